"""The one function that runs a model for our criterions, with its logits deferred."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...functional import Deferral, borrowed_linear, built, deferring, shared_grids
from ..batches import BatchLayout, Inputs, NoiseFunction, two_views
from ..model import masking_times, reading_layers
from ..protocols import Model, Sample
from .finder import HeadFinder
from .report import NO_PROJECTION, HeadReport
from .softmax_watch import Normalize, scores_of


@dataclass
class Plan:
    """How the model is to be run on `sample`, and what the likelihood weighs. Terms change it.

    Attributes:
        views: how many are run. The likelihood scores the first `scored_views`.
        noise, same_masks, separate, read: as for `Criterion.twin_heads`.
        mask_factor, layers: as for `Criterion.ctc_heads`.
        logits: whether a head that is not fused should hold logits, and not log-probabilities.
        states: whether to keep those of the encoder and the decoder. Set `separate` with it.
        likelihood_share: the factor of the likelihood's own loss.
        view_share, last_layer_share: those of each CTC view, and of the last layer's CTC loss.
    """

    model: Model
    sample: Sample
    step: Any = None
    views: int = 1
    scored_views: int = 1
    noise: NoiseFunction | None = None
    same_masks: bool = True
    mask_factor: float = 1.0
    layers: Sequence[int] = ()
    separate: bool = False
    logits: bool = False
    states: bool = False
    read: Callable[[Any], Any] | None = None
    likelihood_share: float = 1.0
    view_share: float = 1.0
    last_layer_share: float = 1.0


class Pass(NamedTuple):
    """`scores` are log-probabilities if `normalized`, and else logits. They may be deferred."""

    scores: Tensor
    normalized: bool
    output: Any
    net_input: Mapping[str, Any] = {}
    layer_states: Sequence[Tensor] = ()
    reading: Any = None


class _Forbidden(Exception):
    pass


class Runner:
    """Runs the models of one task, and says in the log whether each one's head is fused."""

    def __init__(self, task: Any) -> None:
        self.task, self.layout = task, BatchLayout()
        self._finder, self._report = HeadFinder(task), HeadReport()

    def run(
        self, plan: Plan, net_input: Sample, normalize: Normalize | None, *, fuse: bool = True
    ) -> list[Pass]:
        """A pass for each view, or one for both. With no `normalize`, the first output counts."""
        model = plan.model
        inputs: list[Inputs] = [lambda: nullcontext(net_input)]
        if plan.views == 2:
            inputs = two_views(
                model,
                net_input,
                len(plan.sample["target"]),
                self.layout,
                plan.noise,
                separate=plan.separate or plan.read is not None,
                same_masks=plan.same_masks,
            )
        passes: list[Pass] = []
        heads: list[Deferral] = []
        is_declared = fuse and hasattr(model, "fused_head")
        for view in inputs:
            with ExitStack() as context:
                if plan.mask_factor != 1:
                    context.enter_context(masking_times(model, plan.mask_factor))
                states: list[Tensor] = []
                if plan.layers:
                    states = context.enter_context(reading_layers(model, plan.layers))
                made = declared_pass(model, view) if is_declared else None
                if is_declared and made is None:
                    self._report.say(model, "its fused_head method returns None")
                    is_declared = fuse = False
                if is_searched := fuse and made is None:
                    deferrals = context.enter_context(self._finder.deferring(model))
                if made is None:
                    with view() as given:
                        output = model(**given)
                    made = Pass(*scores_of(output, normalize, plan.logits), output, given)
                reading = plan.read(made.output) if plan.read and not passes else None
            heads += self._finder.heads(model, deferrals) if is_searched else []
            passes.append(made._replace(layer_states=states, reading=reading))
        passes = of_one_kind(passes) if len(passes) > 1 else passes
        if fuse:
            self._say(model, passes, heads)
        return passes

    def _say(self, model: Any, passes: list[Pass], heads: list[Deferral]) -> None:
        scores, normalized = [x.scores for x in passes], passes[0].normalized
        if shared_grids(scores, normalized):
            self._report.say(model, None, next((x for x in heads if x.made(scores[0])), None))
            return
        if len(scores) > 1 and all(shared_grids([x], normalized) for x in scores):
            cause = "its two passes are not known to project by the same weight"
            self._report.say(model, cause, heads[0] if heads else None)
        elif getattr(getattr(model, "decoder", None), "adaptive_softmax", None):
            self._report.say(model, "the model uses an adaptive softmax")
        elif head := next((x for x in heads if x.built_by), None):
            self._report.say(model, None, head)
        elif heads:
            self._report.say(model, "its scores are no log-softmax of its logits", heads[-1])
        elif not self._finder.is_pausing(model):
            self._report.say(model, NO_PROJECTION)
        passes[:] = built_alike(passes)


def built_alike(passes: list[Pass]) -> list[Pass]:
    return [x._replace(scores=built(x.scores, "the criterion")) for x in passes]


def of_one_kind(passes: list[Pass]) -> list[Pass]:
    """A model may give one view's logits, and only the other's log-probabilities."""
    if not any(x.normalized for x in passes):
        return passes
    scores = (x.scores if x.normalized else x.scores.float().log_softmax(-1) for x in passes)
    return [x._replace(scores=y, normalized=True) for x, y in zip(passes, scores, strict=True)]


def declared_pass(model: Any, view: Inputs, *args: Any) -> Pass | None:
    """By the model's `fused_head`, unless that returns None."""
    try:
        # Nothing is deferred, but an earlier view's weight is guarded.
        with deferring(lambda _: False, ()), view() as given:
            if (declared := model.fused_head(*args, **given)) is None:
                raise _Forbidden  # or `view` would miss the pass that it was made for
    except _Forbidden:
        return None
    if not isinstance(declared, tuple | list) or len(declared) not in (3, 4):
        raise ValueError(
            f"{type(model).__name__}.fused_head must return (features, weight, bias), "
            "(features, weight, bias, extra) or None"
        )
    head, extra = declared[:3], declared[3] if len(declared) > 3 else None
    logits = borrowed_linear(*head)
    logits = F.linear(*head) if logits is None else logits
    return Pass(logits, False, (logits, extra), given)

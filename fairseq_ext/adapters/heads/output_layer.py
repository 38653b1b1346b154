"""Running a model up to, but not through, its projection onto the vocabulary.

The model runs once, with its logits deferred. The head is fused if they still are at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ...functional import (
    LOG_PROBS,
    Deferral,
    LogProbs,
    borrowed_linear,
    built,
    deferring,
    projection_behind,
    share_a_projection,
)
from ..batches import Inputs
from .finder import HeadFinder
from .report import NO_PROJECTION, HeadReport
from .softmax_watch import SoftmaxWatch


class Scores(NamedTuple):
    """What one pass of the model gives. The fields are those of a `Head`."""

    features: Tensor
    weight: Tensor | LogProbs | None
    bias: Tensor | None
    output: Any
    target: Tensor
    reading: Any
    deferred: Tensor | None = None
    """The scores that a fused head stands for."""
    report: Callable[[str | None], None] = lambda _: None
    """Says in the log that the head is fused, or why it is not."""


class ScoreOptions(NamedTuple):
    first_output: bool
    """Score the model's first output, as `masked_lm` does, and not its log-probabilities."""
    logits: bool | None
    """Where the head is not fused, whether to give logits; with None, if the model has any."""
    read: Callable[[Any], Any] | None
    normalize: Callable[[Any], Tensor] | None = None
    """Stands in for the model's `get_normalized_probs`."""
    unchanged: bool = False
    """Fuse only if no factor, bias or mask follows the projection."""


class _Forbidden(Exception):
    pass


class OutputLayerReader:
    """Runs models, each up to its projection if possible, and else to its log-probabilities."""

    def __init__(self, task: Any) -> None:
        self._finder, self._report = HeadFinder(task), HeadReport()

    def __call__(
        self, model: Any, sample: Any, inputs: Inputs, options: ScoreOptions, *, fuse: bool = True
    ) -> Scores:
        """Hand the results for all of a batch's views to `on_one_projection`."""
        finder = self._finder
        if fuse and hasattr(model, "fused_head"):
            if declared := self._declared(model, sample, inputs, options):
                return declared
            self._report.say(model, "its fused_head method returns None")
            fuse = False
        watch = SoftmaxWatch()
        with finder.deferring(model) if fuse else nullcontext([]) as deferrals:
            with inputs() as net_input:
                output = model(**net_input)
            with nullcontext() if options.first_output or options.logits is False else watch:
                scores = output[0] if options.first_output else _log_probs(model, output, options)
            rest = output, model.get_targets(sample, output), options.read and options.read(output)
        behind = projection_behind(scores, options.unchanged, not options.first_output)
        heads = finder.heads(model, deferrals) if fuse else []
        if behind:
            head = next((x for x in heads if x.made(scores)), None)
            report = partial(self._report.say, model, head=head)
            return Scores(behind.views[0], behind.weight, behind.bias, *rest, scores, report)
        if fuse and (heads or not finder.is_pausing(model)):
            self._explain(model, heads)
        logits = scores if options.first_output else watch.logits_of(scores)
        if logits is None and options.logits:
            raise ValueError(
                f"the criterion asks for logits, but {type(model).__name__} normalises in its own "
                "way, with no log-softmax at the end; leave out logits=True, and score its "
                "log-probabilities"
            )
        if logits is None:
            return Scores(built(scores, "the criterion"), LOG_PROBS, None, *rest)
        return Scores(built(logits, "the criterion"), None, None, *rest)

    def _explain(self, model: Any, heads: list[Deferral]) -> None:
        if getattr(getattr(model, "decoder", None), "adaptive_softmax", None):
            self._report.say(model, "the model uses an adaptive softmax")
        elif head := next((x for x in heads if x.built_by), None):
            self._report.say(model, None, head)
        elif heads:
            self._report.say(model, "its scores are no log-softmax of its logits", heads[-1])
        else:
            self._report.say(model, NO_PROJECTION)

    def _declared(
        self, model: Any, sample: Any, inputs: Inputs, options: ScoreOptions
    ) -> Scores | None:
        try:
            # Nothing is deferred, but an earlier view's weight is guarded.
            with deferring(lambda _: False, ()), inputs() as net_input:
                if (declared := model.fused_head(**net_input)) is None:
                    raise _Forbidden  # or `inputs` would miss the pass that it was made for
        except _Forbidden:
            return None
        if not isinstance(declared, tuple | list) or len(declared) not in (3, 4):
            raise ValueError(
                f"{type(model).__name__}.fused_head must return (features, weight, bias), "
                "(features, weight, bias, extra) or None"
            )
        head, extra = declared[:3], declared[3] if len(declared) > 3 else None
        logits = borrowed_linear(*head)
        output = (F.linear(*head) if logits is None else logits, extra)
        reading = options.read and options.read(output)
        rest = output, model.get_targets(sample, output), reading
        if behind := projection_behind(logits, False, False):
            head = behind.views[0], behind.weight, behind.bias
        return Scores(head[0], head[1], head[2], *rest, logits, partial(self._report.say, model))


def on_one_projection(passes: list[Scores]) -> list[Scores]:
    """Views share tiles only if they share a projection. Otherwise each gets its own logits."""
    first, last = passes[0], passes[-1]
    plain = next((x for x in passes if not isinstance(x.weight, Tensor)), None)
    if plain is None and (first is last or share_a_projection(first.deferred, last.deferred)):
        first.report(None)
        return passes
    if plain is None:
        first.report("its two passes are not known to project by the same weight")
    return [_unfused(x, plain) if isinstance(x.weight, Tensor) else x for x in passes]


def _unfused(fused: Scores, like: Scores | None) -> Scores:
    """Both views must be of one kind, and the model may have built only one's logits."""
    assert isinstance(fused.weight, Tensor)
    scores = F.linear(fused.features, fused.weight, fused.bias)
    if like is not None and like.weight is LOG_PROBS:
        scores = scores.log_softmax(-1, dtype=like.features.dtype)
    return fused._replace(features=scores, weight=like and like.weight, bias=None, deferred=None)


def _log_probs(model: Any, output: Any, options: ScoreOptions) -> Tensor:
    if options.normalize:
        return options.normalize(output)
    adaptive: Any = getattr(getattr(model, "decoder", None), "adaptive_softmax", None)
    with ExitStack() as hooks:
        if hasattr(adaptive, "lsm"):
            # The adaptive softmax adds to a log-softmax in place, which breaks its backward pass.
            lsm = adaptive.lsm
            hooks.enter_context(lsm.register_forward_hook(lambda _, __, output: output.clone()))
        return model.get_normalized_probs(output, log_probs=True)

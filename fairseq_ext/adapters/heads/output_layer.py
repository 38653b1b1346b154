"""Running a model up to, but not through, its projection onto the vocabulary.

The model runs once, with its logits deferred. The head is fused if they still are at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from ...functional import LOG_PROBS, LogProbs, borrowed_linear, built, projection_behind
from ..batches import Inputs
from .finder import HeadFinder
from .softmax_watch import SoftmaxWatch


class Scores(NamedTuple):
    """What one pass of the model gives. The fields are those of a `Head`."""

    features: Tensor
    weight: Tensor | LogProbs | None
    bias: Tensor | None
    output: Any
    target: Tensor
    reading: Any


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
        self._finder = HeadFinder(task)

    def __call__(
        self, model: Any, sample: Any, inputs: Inputs, options: ScoreOptions, *, fuse: bool = True
    ) -> Scores:
        finder = self._finder
        if fuse and hasattr(model, "fused_head"):
            if declared := self._declared(model, sample, inputs, options):
                return declared
            finder.report(model, "its fused_head method returns None")
            fuse = False
        watch = SoftmaxWatch()
        with finder.deferring(model) if fuse else nullcontext([]) as deferrals:
            with inputs() as net_input:
                output = model(**net_input)
            with nullcontext() if options.first_output or options.logits is False else watch:
                scores = output[0] if options.first_output else _log_probs(model, output, options)
            rest = output, model.get_targets(sample, output), options.read and options.read(output)
        behind = projection_behind(scores, options.unchanged, not options.first_output)
        outcomes = finder.outcomes(model, deferrals) if fuse else []
        if behind:
            finder.report(model, None)
            return Scores(behind.views[0], behind.weight, behind.bias, *rest)
        if outcomes:
            obstacle = next(filter(None, outcomes), "its scores are no log-softmax of its logits")
            is_adaptive = getattr(getattr(model, "decoder", None), "adaptive_softmax", None)
            finder.report(model, "the model uses an adaptive softmax" if is_adaptive else obstacle)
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

    def _declared(
        self, model: Any, sample: Any, inputs: Inputs, options: ScoreOptions
    ) -> Scores | None:
        try:
            with inputs() as net_input:
                if (declared := model.fused_head(**net_input)) is None:
                    raise _Forbidden  # or `inputs` would miss the pass that it was made for
        except _Forbidden:
            return None
        if not isinstance(declared, tuple | list) or len(declared) not in (3, 4):
            raise ValueError(
                f"{type(model).__name__}.fused_head must return (features, weight, bias), "
                "(features, weight, bias, extra) or None"
            )
        features, weight, bias, *extra = declared
        output = (borrowed_linear(features, weight, bias), *(extra or [None]))
        self._finder.report(model, None)
        reading = options.read and options.read(output)
        return Scores(features, weight, bias, output, model.get_targets(sample, output), reading)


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

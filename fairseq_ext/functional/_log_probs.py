"""Scoring log-probabilities as they are, for a model that normalises in its own way."""

from __future__ import annotations

from enum import Enum

from torch import Tensor

from ._engine import (
    Head,
    LossOutput,
    Options,
    accumulation_dtype,
    check_head,
    check_target,
    find_positions,
    not_compiled,
)


class LogProbs(Enum):
    LOG_PROBS = "LOG_PROBS"


LOG_PROBS = LogProbs.LOG_PROBS
"""In place of a `weight`: the features are log-probabilities, and are not normalised again."""


def head_of(
    views: tuple[Tensor, ...], weight: Tensor | LogProbs | None, bias: Tensor | None
) -> Head:
    if weight is None or isinstance(weight, LogProbs):
        if bias is not None:
            raise ValueError("bias needs a weight; add it to the logits instead")
        return Head(views)
    return Head(views, weight, bias)


@not_compiled
def score_log_probs(log_probs: Tensor, target: Tensor, options: Options) -> LossOutput:
    """The smoothed cross-entropy. It is linear in its input, so tiles would save nothing."""
    if options.z_loss or options.shard is not None:
        raise ValueError("z_loss and shard need logits, not LOG_PROBS")
    check_head(Head((log_probs,)), ["hidden"])
    check_target(target, log_probs, "hidden")
    vocab_size, wide = log_probs.shape[-1], accumulation_dtype(log_probs.dtype)
    *_, count = find_positions(target, vocab_size, options.ignore_index, False, target.device)
    live, (on, off) = target != options.ignore_index, options.target_weights(vocab_size)
    at_target = log_probs.gather(-1, target.long().where(live, 0)[..., None]).squeeze(-1)
    loss = nll = -at_target.to(wide).where(live, 0)
    if off:
        loss = (on - off) * nll - off * log_probs.sum(-1, dtype=wide).where(live, 0)
    if options.reduction != "none":
        loss = loss.sum() / (max(count, 1) if options.reduction == "mean" else 1)
    correct = (log_probs.detach().argmax(-1) == target) & live
    return LossOutput(loss, nll.detach().sum(), correct.sum(), live.sum())

"""Scoring log-probabilities as they are, for a model that normalises in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import torch
from torch import Tensor

from .objective import Stats, accumulation_dtype
from .projection import Projection
from .softmax import sum_over_views
from .targets import Targets


class LogProbs(Enum):
    LOG_PROBS = "LOG_PROBS"


LOG_PROBS = LogProbs.LOG_PROBS
"""In place of a `weight`: the features are log-probabilities, and are not normalised again."""


def projection_of(
    views: Sequence[Tensor], weight: Tensor | LogProbs | None, bias: Tensor | None = None
) -> Projection:
    if weight is None or isinstance(weight, LogProbs):
        if bias is not None:
            raise ValueError("bias needs a weight; add it to the logits instead")
        return Projection(tuple(views))
    return Projection(tuple(views), weight, bias)


def score_log_probs(views: Sequence[Tensor], index: Tensor, targets: Targets) -> Stats:
    """The smoothed cross-entropy per position. It is linear, so tiles would save nothing."""
    shape, wide = views[0].shape[:-1], accumulation_dtype(views[0].dtype)
    columns = index.new_zeros(shape.numel()).index_copy_(0, index, targets.columns).view(*shape, 1)

    def visited(values: list[Tensor]) -> Tensor:
        return torch.stack(values).view(len(views), shape.numel()).index_select(1, index)

    loss = nll = -visited([view.gather(-1, columns) for view in views]).to(wide)
    if targets.off:
        totals = visited([view.sum(-1, dtype=wide) for view in views])
        loss = (targets.on - targets.off) * nll - targets.off * totals
    correct = visited([view.detach().argmax(-1) for view in views]) == targets.classes
    return sum_over_views({"loss": loss, "nll": nll.detach(), "correct": correct}, targets.live)

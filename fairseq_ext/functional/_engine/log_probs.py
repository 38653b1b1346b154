"""Scoring log-probabilities as they are, for a model that normalises in its own way."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .objective import Stats, accumulation_dtype
from .softmax import sum_over_views
from .targets import Targets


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

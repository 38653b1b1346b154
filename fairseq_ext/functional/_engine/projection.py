"""The features of some positions, and the linear map that makes their logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


class LogProbs(Enum):
    LOG_PROBS = "LOG_PROBS"


LOG_PROBS = LogProbs.LOG_PROBS
"""In place of a `weight`: the features are log-probabilities, and are not normalised again."""


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


@dataclass(frozen=True)
class Projection:
    """One or more views of the same positions, and the linear map that makes their logits.

    With no `weight`, the views are the logits themselves.
    """

    views: tuple[Tensor, ...]
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return (*self.views, self.weight, self.bias)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Any]) -> Projection:
        *views, weight, bias = tensors
        return cls(tuple(views), weight, bias)

    @property
    def width(self) -> int:
        """The number of logits per position on this rank."""
        return self.views[0].shape[-1] if self.weight is None else self.weight.shape[0]

    def flattened(self) -> Projection:
        views = (view.reshape(view.shape[:-1].numel(), view.shape[-1]) for view in self.views)
        return Projection(tuple(views), self.weight, self.bias)

    def logit_dtype(self) -> torch.dtype:
        """The dtype that `F.linear` would return here."""
        dtype = self.views[0].dtype
        if self.weight is None or dtype == torch.float64:
            return dtype
        return autocast_dtype(self.weight.device) or dtype


def projection_of(
    views: Sequence[Tensor], weight: Tensor | LogProbs | None, bias: Tensor | None = None
) -> Projection:
    if weight is None or isinstance(weight, LogProbs):
        if bias is not None:
            raise ValueError("bias needs a weight; add it to the logits instead")
        return Projection(tuple(views))
    return Projection(tuple(views), weight, bias)


class LogitBounds:
    """What is known of a flattened projection's fp16 logits before any is made: |h·w| ≤ ‖h‖ ‖w‖.

    Only the positions in `index` count, since the others may hold anything.
    """

    def __init__(self, projection: Projection, index: Tensor) -> None:
        self._projection, self._index = projection, index

    @cached_property
    def _weight_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._projection.weight, dim=-1, dtype=torch.float32).max()

    def _largest_product(self, rows: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32)
        return norms[self._index].max() * self._weight_norm

    @cached_property
    def log_normalizer(self) -> Tensor:
        """At least the magnitude of every logsumexp."""
        projection = self._projection
        bound = torch.stack([self._largest_product(view) for view in projection.views]).max()
        # The highest bias, not the largest: a class may be masked with -inf.
        offset = 0 if projection.bias is None else projection.bias.max().abs()
        return bound + offset + math.log(projection.width)

    @cached_property
    def gap(self) -> Tensor:
        """At least the difference between two views' logits, their rounding included."""
        a, b = self._projection.views
        return self._largest_product(a.float() - b) + self.log_normalizer * 2**-9

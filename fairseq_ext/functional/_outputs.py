"""What the losses per position return."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ._engine import Positions, Stats


@dataclass(frozen=True)
class LossOutput:
    """A loss, and detached sums over the positions that were not ignored.

    Attributes:
        loss: differentiable and reduced as asked; fp32 for half-precision input.
        nll: the unsmoothed negative log-likelihood, in nats.
        correct: how many positions have the target as argmax (the lowest index wins a tie).
        count: how many positions there are.
    """

    loss: Tensor
    nll: Tensor
    correct: Tensor
    count: Tensor


@dataclass(frozen=True)
class TwoViewOutput(LossOutput):
    """A `LossOutput` with `kl`, the detached and unweighted sum of the divergence, in nats."""

    kl: Tensor


@dataclass(frozen=True)
class ObjectiveOutput(LossOutput):
    """A `LossOutput` with the divergences, as detached and unweighted sums in nats.

    `kept` is how many of the `count` positions drop-worst has left in `loss` and in those sums.
    """

    kept: int
    _positions: Positions = field(repr=False, compare=False)
    _values: Stats = field(repr=False, compare=False)
    _dropped: Tensor | None = field(repr=False, compare=False)
    _weights: Tensor | None = field(default=None, repr=False, compare=False)

    @property
    def kl(self) -> Tensor:
        """The views' symmetric KL; 0 with one view."""
        return self._sum("kl")

    @property
    def teacher_kl(self) -> Tensor:
        """The scored views' KL from the teachers; 0 with none."""
        return self._sum("teacher_kl")

    @property
    def row_losses(self) -> Tensor:
        """One for each `RowLoss`."""
        return self._sum("row_losses") if "row_losses" in self._values else self.nll.new_zeros(0)

    def _sum(self, name: str) -> Tensor:
        if (values := self._values.get(name)) is None:
            return self.nll.new_zeros(())
        return (values if self._weights is None else values * self._weights).sum(-1)

    def nll_by_position(self) -> Tensor:
        """What `nll` adds up, in the target's shape."""
        return self._positions.spread(self._values["nll"])

    def weighted(self) -> ObjectiveOutput:
        """With `position_weight` in the sums of the KLs and the row losses."""
        return replace(self, _weights=self._positions.weights)

    def weight_by_position(self) -> Tensor:
        """`position_weight` in the target's shape, or 1; but 0 where it is ignored or dropped."""
        weights, live = self._positions.weights, self._positions.targets.live
        weights = torch.ones_like(self._values["nll"]) if weights is None else weights
        weights = weights if live is None else weights * live
        weights = weights if self._dropped is None else weights.index_fill(0, self._dropped, 0)
        return self._positions.spread(weights)

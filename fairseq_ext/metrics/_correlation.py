"""Pearson's correlation from sums, and Spearman's from the rows themselves."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ._reducer import ROWS_SUFFIX
from ._statistic import Named, Totals, Values, fairseq_metrics, log_scores


def moments(x: Tensor, y: Tensor) -> Tensor:
    """The sums of 1, x, y, x², y² and xy per column, in fp64."""
    x, y = (side.double() if side.dim() > 1 else side.double()[:, None] for side in (x, y))
    return torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y]).sum(1)


def pearson(sums: Tensor) -> float:
    """The mean over the columns. A constant column counts 0: NaN could never be the best score."""
    rows, x, y, xx, yy, xy = sums
    spread_x, spread_y = rows * xx - x * x, rows * yy - y * y
    varies = (spread_x > 1e-14 * rows * xx) & (spread_y > 1e-14 * rows * yy)
    correlation = ((rows * xy - x * y) / (spread_x * spread_y).sqrt()).clamp(-1, 1)
    return float(correlation.where(varies | ~sums.isfinite().all(0), 0).mean())


@dataclass(frozen=True)
class Correlation(Named):
    """Logs `scale` × Pearson's r of the value `name`: two tensors `[rows]` or `[rows, columns]`."""

    name: str
    _: KW_ONLY
    scale: float = 1.0
    digits: int = 4

    def _log_keys(self) -> tuple[str, ...]:
        return self.name, f"_{self.name}"

    def _maximizes(self, key: str) -> bool:
        return key == self.name

    def encode(self, values: Values) -> Values:
        if self.name not in values:
            return {}
        x, y = values[self.name]
        if x.shape != y.shape or x.dim() not in (1, 2):
            raise ValueError(
                f"Correlation({self.name!r}) needs two tensors of one shape, [rows] or "
                f"[rows, columns], got {tuple(x.shape)} and {tuple(y.shape)}"
            )
        return {self._entry(): self._summary(x, y)}

    def _summary(self, x: Tensor, y: Tensor) -> Tensor:
        return moments(x, y)

    def _score(self, summary: Tensor) -> float:
        return self.scale * pearson(summary)

    def log(self, totals: Totals) -> None:
        if self.name in totals:
            log_scores(self.name, totals[self.name], {self.name: self._score}, self.digits)


def _ranks(values: Tensor) -> Tensor:
    """Along the last dimension. Equal values share the mean of their places."""
    ordered = values.sort().values
    first, last = (torch.searchsorted(ordered, values, side=side) for side in ("left", "right"))
    return (first + last) / 2


@dataclass(frozen=True)
class RankCorrelation(Correlation):
    """Spearman's correlation. It keeps every row, so give it values in validation only."""

    def _entry(self) -> str:
        return self.name + ROWS_SUFFIX

    def _summary(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.stack([side.double().reshape(len(side), -1) for side in (x, y)], 1)

    def _score(self, summary: Tensor) -> float:
        x, y = _ranks(summary.permute(1, 2, 0).contiguous())
        return super()._score(moments(x.T, y.T))

    def log(self, totals: Totals) -> None:
        if self._entry() not in totals:
            return
        metrics, hidden = fairseq_metrics(), f"_{self.name}"
        log_scores(self.name, None, {self.name: self._score}, self.digits)
        for meters in metrics.get_active_aggregators():
            # That one lasts for the whole run, and is stored in checkpoints.
            earlier = 0 if meters is metrics.get_meters("valid") else meters[hidden].sum
            rows = totals[self._entry()]
            meters[hidden].sum = torch.cat([earlier, rows]) if torch.is_tensor(earlier) else rows

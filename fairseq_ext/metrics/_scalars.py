"""Statistics of one number per batch."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ._reducer import PEAK_SUFFIX
from ._statistic import (
    Named,
    Totals,
    Values,
    fairseq_metrics,
    keep_readable,
    log_scores,
    pick,
    readable_digits,
    refuse_if_taken,
)

WEIGHT_SUFFIX = ":weight"
_BLOCK = 2**22


def _sum(tensor: Tensor) -> Tensor:
    # A sum in fp64 makes an fp64 copy of its input first.
    if tensor.numel() <= _BLOCK:
        return tensor.sum(dtype=torch.float64)
    rows = _BLOCK // (tensor.numel() // len(tensor))
    return torch.stack([_sum(part) for part in (tensor.split(rows) if rows else tensor)]).sum()


def _summed(values: Values, *names: str | None) -> Values:
    return {
        name: _sum(value) if isinstance(value, Tensor) else value
        for name, value in pick(values, *names).items()
    }


@dataclass(frozen=True)
class Sum(Named):
    """Logs the total of the value `name`."""

    name: str
    _: KW_ONLY
    digits: int = 3
    _sums_values = True

    def encode(self, values: Values) -> Values:
        return _summed(values, self.name)

    def log(self, totals: Totals) -> None:
        if self.name in totals:
            refuse_if_taken(self.name, self.name, derived=False)
            fairseq_metrics().log_scalar_sum(self.name, float(totals[self.name]), round=self.digits)
            keep_readable(self.name, self.digits, "sum")


@dataclass(frozen=True)
class Mean(Named):
    """A weighted mean: logs the total of the value `name` over the total of the value `per`.

    Give `name` as a sum over the batch, or as a tensor of its terms. `per=None` divides by the
    number of updates or validation steps. `bits` converts from nats. A batch that has the value
    `<name>:weight` counts by that instead of by `per`.
    """

    name: str
    _: KW_ONLY
    per: str | None = "sample_size"
    bits: bool = False
    digits: int = 3
    _sums_values = True

    def encode(self, values: Values) -> Values:
        if self.name not in values:
            return {}
        if self.per is not None and self.per not in values:
            raise ValueError(
                f"Mean({self.name!r}) divides by {self.per!r}, which the criterion did not return "
                f"(it returned: {', '.join(values)})"
            )
        return _summed(values, self.name, self.per, self.name + WEIGHT_SUFFIX)

    def _implied_entries(self, output: Values) -> Values:
        # Its own copy of the weight leaves out the batches that lack the value.
        if self.per is None or self.name not in output:
            return {}
        return {self.name + WEIGHT_SUFFIX: output.get(self.per, 0)}

    def log(self, totals: Totals) -> None:
        if self.name not in totals:
            return
        weight = float(totals.get(self.name + WEIGHT_SUFFIX, 1))
        unit = math.log(2) if self.bits else 1
        mean = float(totals[self.name]) / weight / unit if weight else 0.0
        refuse_if_taken(self.name, self.name, derived=False)
        fairseq_metrics().log_scalar(self.name, mean, weight, round=self.digits)
        keep_readable(self.name, self.digits, "avg")


@dataclass(frozen=True)
class Ratio(Named):
    """Logs, as `name`, `scale` times the total of one value over the total of another."""

    name: str
    numerator: str
    denominator: str
    _: KW_ONLY
    scale: float = 1.0
    digits: int = 3
    _sums_values = True

    def _log_keys(self) -> tuple[str, ...]:
        return self.name, f"_{self.name}"

    def _entry(self) -> str:
        return self.numerator

    def encode(self, values: Values) -> Values:
        parts = _summed(values, self.numerator, self.denominator)
        if self.numerator in parts and self.denominator not in parts:
            raise ValueError(
                f"Ratio({self.name!r}) divides by {self.denominator!r}, which the criterion did "
                f"not return (it returned: {', '.join(values)})"
            )
        return parts

    def _score(self, pair: Tensor) -> float:
        return self.scale * float(pair[0] / pair[1])

    def log(self, totals: Totals) -> None:
        if self.numerator in totals:
            pair = torch.stack([totals[self.numerator], totals[self.denominator]])
            log_scores(self.name, pair, {self.name: self._score}, self.digits)


@dataclass(frozen=True)
class Maximum(Named):
    """Logs the largest element that the value `name` has had."""

    name: str
    _: KW_ONLY
    digits: int = 3

    def encode(self, values: Values) -> Values:
        if self.name not in values:
            return {}
        value = values[self.name]
        elements = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        return {self._entry(): elements.amax().double()} if elements.numel() else {}

    def _entry(self) -> str:
        return self.name + PEAK_SUFFIX

    def log(self, totals: Totals) -> None:
        if self._entry() not in totals:
            return
        metrics, peak = fairseq_metrics(), float(totals[self._entry()])
        refuse_if_taken(self.name, self.name, derived=False)
        # A meter updated with weight 0 shows its latest value, and each interval has its own.
        for meters in metrics.get_active_aggregators():
            if self.name not in meters:
                meters.add_meter(self.name, metrics.AverageMeter(round=self.digits), 10)
            so_far = meters[self.name].val
            meters[self.name].update(peak if so_far is None else max(so_far, peak), 0)
        keep_readable(self.name, self.digits, "val")


@dataclass(frozen=True)
class Perplexity(Named):
    """Logs, as `name`, 2 to the power of a `Mean` that is in bits."""

    name: str = "ppl"
    _: KW_ONLY
    of: str = "nll_loss"

    def _entry(self) -> str:
        return self.of

    def _score(self, meters: Any) -> float | None:
        bits = meters[self.of].avg
        if bits is None:
            return None
        return math.inf if bits >= 1024 else round(2 ** float(bits), 2)

    def log(self, totals: Totals) -> None:
        if self.of in totals:
            fairseq_metrics().log_derived(self.name, self._score)


@dataclass(frozen=True)
class Average(Named):
    """Logs, as `name`, the mean of the log keys in `of`, which earlier statistics must log."""

    name: str
    _: KW_ONLY
    of: tuple[str, ...]
    digits: int = 4

    def _needs(self) -> None:
        return None

    def _score(self, meters: Any) -> float | None:
        parts = [meters.get_smoothed_value(key) for key in self.of]
        if None in parts:
            return None
        mean = sum(parts) / len(parts)
        return round(mean, readable_digits(mean, self.digits))

    def log(self, totals: Totals) -> None:
        metrics = fairseq_metrics()
        for meters in metrics.get_active_aggregators():
            if self.name not in meters and all(key in meters for key in self.of):
                meters.add_meter(self.name, metrics.MetersDict._DerivedMeter(self._score), 20)

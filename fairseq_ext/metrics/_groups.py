"""A mean for each of many groups, such as language pairs."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ._statistic import Named, Totals, Values, fairseq_metrics, readable_digits

_PRIORITY = 30  # after the criterion's other keys, and before the trainer's


@dataclass(frozen=True)
class MeanByGroup(Named):
    """A `Mean` for each of `groups`, logged as `<name>_<group>`.

    The value `<name>_by_group` is `(totals, weights, places)`: tensors that broadcast together,
    of which `places` says to which of `groups` each element belongs, or -1 for none. A group is
    logged once it has a weight. `groups` may be a list that grows between updates, alike on every
    rank.
    """

    name: str
    groups: Sequence[str]
    _: KW_ONLY
    bits: bool = False
    digits: int = 3

    def _entry(self) -> str:
        return f"{self.name}_by_group"

    def _log_keys(self) -> tuple[str, ...]:
        return self._entry(), *(f"{self.name}_{group}" for group in self.groups)

    def encode(self, values: Values) -> Values:
        if self._entry() not in values:
            return {}
        *parts, places = torch.broadcast_tensors(*values[self._entry()])
        both = torch.stack([part.flatten().double() for part in parts])
        sums = both.new_zeros(2, 1 + len(self.groups))
        return {self._entry(): sums.index_add_(1, places.flatten() + 1, both)[:, 1:].contiguous()}

    def log(self, totals: Totals) -> None:
        if self._entry() not in totals:
            return
        sums, weights = totals[self._entry()].tolist()
        unit = math.log(2) if self.bits else 1
        found = {
            f"{self.name}_{group}": (total / unit, weight)
            for group, total, weight in zip(self.groups, sums, weights, strict=True)
            if weight
        }
        for meters in fairseq_metrics().get_active_aggregators():
            _add_meters(meters, [key for key in found if key not in meters])
            for key, (total, weight) in found.items():
                meter = meters[key]
                meter.val, meter.sum, meter.count = (
                    total / weight,
                    meter.sum + total,
                    meter.count + weight,
                )
                meter.round = readable_digits(meter.sum / meter.count, self.digits)


def _add_meters(meters: Any, keys: Sequence[str]) -> None:
    """fairseq sorts all its meters again for each new one, and starts afresh at every update."""
    make = fairseq_metrics().AverageMeter
    for key in keys[:-1]:
        meters.priorities.append((_PRIORITY, len(meters.priorities), key))
        OrderedDict.__setitem__(meters, key, make())
    meters.priorities.sort()
    for key in keys[-1:]:
        meters.add_meter(key, make(), _PRIORITY)

"""Statistics of the latest updates, as plain data that any fairseq can load."""

from __future__ import annotations

import math
from statistics import fmean, median
from typing import Any


class RunningValues:
    """A window and a lifetime total for each named value. `state` is updated in place."""

    def __init__(self, state: dict[str, Any], window: int) -> None:
        self._state = state
        self._window = window

    def add(self, name: str, value: float) -> None:
        # One overflowed step would otherwise spoil the lifetime mean for good.
        if math.isfinite(value):
            entry = self._state.setdefault(name, {"recent": [], "total": 0.0, "count": 0})
            entry["recent"] = [*entry["recent"], value][-self._window :]
            entry["total"] += value
            entry["count"] += 1

    def summary(self, name: str) -> dict[str, float]:
        if name not in self._state:
            return {}
        entry = self._state[name]
        return {
            "median": median(entry["recent"]),
            "mean": fmean(entry["recent"]),
            "max": max(entry["recent"]),
            "run_mean": entry["total"] / entry["count"],
        }

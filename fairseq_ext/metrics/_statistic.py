"""The interface of a declared statistic."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Values = Mapping[str, Any]
"""Numbers and tensors by name."""

Totals = Mapping[str, Tensor]
"""Values added up over micro-batches and ranks, as fp64 tensors on the CPU."""


class Statistic(ABC):
    """Something to log. It travels as sums, so how the data was split cannot change it."""

    def encode(self, values: Values) -> Values:
        """Turn one batch's values into entries of the logging output that can be added up.

        An empty result means that this batch has nothing for this statistic.
        """
        return {}

    def _implied_entries(self, output: Values) -> Values:
        """Entries to add to a logging output before it is added to others."""
        return {}

    @abstractmethod
    def log(self, totals: Totals) -> None:
        """Record the totals of one update or validation step in fairseq's meters."""


def fairseq_metrics() -> Any:
    # Importing fairseq registers the criterions, which import this package: it cannot come first.
    from fairseq.logging import metrics

    return metrics


def pick(values: Values, *names: str | None) -> Values:
    return {name: values[name] for name in names if name is not None and name in values}


def log_scores(
    key: str, total: Tensor, scores: Mapping[str, Callable[[Tensor], float]], digits: int
) -> None:
    """Add `total` to a hidden meter, and log each score as a function of that meter's sum.

    Only fairseq's own meter classes are used, so that checkpoints open without this package.
    """
    metrics, hidden = fairseq_metrics(), f"_{key}"
    metrics.log_scalar_sum(hidden, total)
    for name, score in scores.items():

        def current(meters: Any, score: Callable[[Tensor], float] = score) -> float | None:
            summed = meters[hidden].sum
            return round(score(summed), digits) if isinstance(summed, Tensor) else None

        metrics.log_derived(name, current)

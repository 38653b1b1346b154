"""The interface of a declared statistic."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from torch import Tensor

from ..compat.older import with_sums

Values = Mapping[str, Any]
"""Numbers and tensors by name."""

Totals = Mapping[str, Tensor]
"""Values added up over micro-batches and ranks, as fp64 tensors on the CPU."""

TRAINER_KEYS = (
    *("wps", "ups", "wpb", "bsz", "num_updates", "lr", "gnorm", "clip", "loss_scale"),
    *("train_wall", "wall", "gb_free", "epoch", "update"),
)


class Statistic(ABC):
    """Something to log. It travels as sums, so how the data was split cannot change it.

    A subclass must use only fairseq's own meter classes, or checkpoints will not open without it.
    """

    _sums_values: ClassVar[bool] = False
    """Whether each entry is the sum of the value of its name, which several may then share."""

    def encode(self, values: Values) -> Values:
        """Turn one batch's values into entries of the logging output that can be added up.

        An empty result means that this batch has nothing for this statistic.
        """
        return {}

    def _implied_entries(self, output: Values) -> Values:
        """Entries to add to a logging output before it is added to others."""
        return {}

    def _log_keys(self) -> tuple[str, ...]:
        """The meters that `log` writes, its own name first. Empty if they are not known."""
        return ()

    def _needs(self) -> str | None:
        """The entry whose absence from all batches deserves a warning."""
        return None

    def _maximizes(self, key: str) -> bool:
        """Whether it logs `key`, and higher is better."""
        return False

    def _check_usable(self) -> None:  # noqa: B027
        """Raise at the start of a run, and not at its first validation."""

    @abstractmethod
    def log(self, totals: Totals) -> None:
        """Record the totals of one update or validation step in fairseq's meters."""


@dataclass(frozen=True)
class Named(Statistic):
    """With `optional`, it is no cause for a warning if no batch has the value.

    With `maximize`, the best checkpoint by this statistic is that with its highest value.
    """

    name: str
    optional: bool = field(default=False, kw_only=True, repr=False, compare=False)
    maximize: bool = field(default=False, kw_only=True, repr=False, compare=False)

    def _maximizes(self, key: str) -> bool:
        return self.maximize and key in self._log_keys()

    def _entry(self) -> str:
        return self.name

    def _log_keys(self) -> tuple[str, ...]:
        return (self.name,)

    def _needs(self) -> str | None:
        return None if self.optional else self._entry()


@cache
def fairseq_metrics() -> Any:
    # Importing fairseq registers the criterions, which import this package: it cannot come first.
    from fairseq.logging import metrics

    return with_sums(metrics)


def pick(values: Values, *names: str | None) -> Values:
    return {name: values[name] for name in names if name is not None and name in values}


def readable_digits(value: float | None, digits: int) -> int:
    """`digits`, or enough for three significant ones where that would show next to nothing."""
    tiny = value is not None and digits > 0 and 0 < abs(value) < 10**-digits
    return 2 - math.floor(math.log10(abs(value))) if tiny and value else digits


def keep_readable(name: str, digits: int, attribute: str) -> None:
    """Set the rounding of each active meter of this name to suit the value in `attribute`."""
    for meters in fairseq_metrics().get_active_aggregators():
        meters[name].round = readable_digits(getattr(meters[name], attribute, None), digits)


def mark_restored_meters() -> None:
    """After a resume. Another criterion may have made them, as meters of another kind."""
    for meters in fairseq_metrics()._aggregators.values():
        for meter in meters.values():
            meter._is_restored = True


def is_of_another_kind(meters: Any, name: str, *, derived: bool) -> bool:
    """Whether `meters` has such a meter. One that came from a checkpoint is removed instead."""
    if name not in meters or isinstance(meters[name], meters._DerivedMeter) == derived:
        return False
    if hasattr(meters[name], "_is_restored"):
        del meters[name]
        meters.priorities = [entry for entry in meters.priorities if entry[-1] != name]
    return name in meters


def refuse_if_taken(name: str, owner: str, *, derived: bool) -> None:
    """Some keys are known only once there are values, as a confusion matrix's `f1` is."""
    for meters in fairseq_metrics().get_active_aggregators():
        if is_of_another_kind(meters, name, derived=derived):
            raise ValueError(
                f"the statistic {owner!r} logs {name!r}, and so does something else; give one of "
                "them another name or prefix"
            )


def log_scores(
    key: str, total: Tensor | None, scores: Mapping[str, Callable[[Tensor], float]], digits: int
) -> None:
    """Add `total` to a hidden meter, and log each score as a function of that meter's sum.

    Only fairseq's own meter classes are used, so that checkpoints open without this package.
    """
    metrics, hidden = fairseq_metrics(), f"_{key}"
    metrics.log_scalar_sum(hidden, 0 if total is None else total)
    for name, score in scores.items():

        def current(meters: Any, score: Callable[[Tensor], float] = score) -> float | None:
            summed = meters[hidden].sum
            if not isinstance(summed, Tensor):
                return None
            value = score(summed)
            return round(value, readable_digits(value, digits))

        refuse_if_taken(name, key.partition(":")[0], derived=True)
        metrics.log_derived(name, current)

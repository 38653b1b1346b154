"""A criterion's statistics at work: none collides with another or vanishes without a word."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ._ranks import RankAlignment
from ._reducer import combine, detached, distinct, on_host, with_weights
from ._statistic import TRAINER_KEYS, Statistic, Values, mark_restored_meters, pick

logger = logging.getLogger(__name__)

Output = dict[str, Any]
AddUp = Callable[[list[Output]], tuple[list[Output], Any]]
"""fairseq's sync, which gives all ranks' outputs and the sums of the trainer's own numbers."""


def check_declared(owner: str, statistics: Sequence[Statistic]) -> None:
    """Two statistics of one log key would be averaged together by fairseq's meter."""
    taken: dict[str, object] = dict.fromkeys(TRAINER_KEYS, "fairseq's trainer")
    for statistic in distinct(statistics):
        if not isinstance(statistic, Statistic):
            raise TypeError(f"{owner}.statistics holds {statistic!r}, which is not a Statistic")
        for key in statistic._log_keys():
            if key in taken:
                raise ValueError(
                    f"{owner}.statistics: {taken[key]} and {statistic} both log "
                    f"{key.lstrip('_')!r}; give one of them another name or prefix"
                )
            taken[key] = statistic


class Reporter:
    """`declared` gives the statistics, which a criterion may still change as it is built."""

    def __init__(self, declared: Callable[[], Sequence[Statistic]]) -> None:
        self._declared = declared
        self._alignment = RankAlignment()
        self._seen: set[str] = set()
        self._returned: set[str] = set()
        self._compared: set[str] = set()
        self._warned = False

    def output(self, values: Values, *, task_may_add: bool = False) -> Output:
        """One batch's logging output. The host does not wait for any tensor's value.

        A task that adds outputs up itself would lose track of which had a value, so with
        `task_may_add` each mean takes its own weight along.
        """
        sizes = pick(values, "ntokens", "nsentences", "sample_size")
        output = {**sizes, **self._encode(values)}
        return with_weights(self._declared(), output) if task_may_add else output

    def _encode(self, values: Values) -> Output:
        entries: Output = {}
        makers: dict[str, Statistic] = {}
        with torch.no_grad():
            for statistic in self._declared():
                for key, entry in statistic.encode(values).items():
                    other = makers.setdefault(key, statistic)
                    if other != statistic and not (other._sums_values and statistic._sums_values):
                        self._check_same(key, (other, statistic), (entries[key], entry))
                    entries[key] = entry
        self._seen.update(entries)
        self._returned.update(values)
        return detached(entries)

    def _check_same(self, key: str, makers: tuple[Any, Any], entries: tuple[Any, Any]) -> None:
        # A statistic of the user's may share an entry. Comparing makes the host wait, so once.
        if key not in self._compared:
            first, second = (x[key] for x in on_host({key: entry} for entry in entries))
            if first.numel() != second.numel() or not first.allclose(second, equal_nan=True):
                raise ValueError(
                    f"{makers[0]} and {makers[1]} put different values into the logging output "
                    f"under {key!r}; give one of them another key"
                )
            self._compared.add(key)

    def sum_over_ranks(
        self,
        outputs: Sequence[Output],
        device: torch.device,
        group: dist.ProcessGroup,
        add_up: AddUp,
        can_be_summed: bool,
    ) -> tuple[list[Output], Any]:
        if not can_be_summed:
            return add_up(list(outputs))
        aligned = self._alignment.align(combine(self._declared(), outputs), device, group)
        summed, extras = add_up([aligned])
        self._seen.update(aligned)
        return [self._alignment.settle(output) for output in on_host(summed) if output], extras

    def maximizes(self, key: str) -> bool:
        return any(statistic._maximizes(key) for statistic in self._declared())

    def resumed(self) -> None:
        mark_restored_meters()

    def warn_of_missing(self) -> None:
        """Once, when there have been batches."""
        if self._warned or not self._returned:
            return
        self._warned = True
        missing = [
            repr(one._log_keys()[0].lstrip("_"))
            for one in distinct(self._declared())
            if (needed := one._needs()) and needed not in self._seen
        ]
        if missing:
            logger.warning(
                f"nothing has been logged for the statistic {', '.join(missing)}: compute has "
                f"returned only {', '.join(sorted(self._returned))}. Check the name, or declare "
                "it with optional=True"
            )

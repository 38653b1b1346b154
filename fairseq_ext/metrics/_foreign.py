"""Our statistics beside the log of someone else's criterion, which stays as that made it."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..functional import to_device
from ._reducer import combine, log
from ._reporter import AddUp, Output, Reporter
from ._statistic import Statistic, fairseq_metrics

logger = logging.getLogger(__name__)

_MARK = "fairseq_ext/"
DUMMY = f"{_MARK}dummy"
"""The key that marks a dummy batch's output, which counts for nothing."""


def marked(output: Output) -> Output:
    """Our entries, to travel in the other criterion's output."""
    return {_MARK + key: value for key, value in output.items()}


def _apart(outputs: Sequence[Output]) -> tuple[list[Output], list[Output]]:
    """Theirs and ours. A multilingual task copies each key under its language pair's name."""
    theirs, ours = [], []
    for output in (x for x in outputs if DUMMY not in x):
        own = {key: value for key, value in output.items() if _MARK not in str(key)}
        if own or not output:
            theirs.append(own)
        if len(own) < len(output):
            keys = (key for key in output if str(key).startswith(_MARK))
            ours.append({key.removeprefix(_MARK): output[key] for key in keys})
    return theirs, ours


def _have_the_same_keys(outputs: list[Output], device: torch.device, group: Any) -> bool:
    checksum = zlib.crc32(repr([*outputs[0]] if outputs else []).encode())
    bounds = to_device(torch.tensor([checksum, -checksum], device="cpu"), device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return not bounds.sum()


class ForeignReporter(Reporter):
    def __init__(self, declared: Callable[[], Sequence[Statistic]]) -> None:
        super().__init__(declared)
        self._theirs = Reporter(tuple)
        self._left_out: set[str] = set()

    def sum_over_ranks(
        self,
        outputs: Sequence[Output],
        device: torch.device,
        group: dist.ProcessGroup,
        add_up: AddUp,
        can_be_summed: bool,
    ) -> tuple[list[Output], Any]:
        theirs, ours = _apart(outputs)
        # fairseq adds up by position, which fails if a rank has dropped its batch.
        if can_be_summed and not _have_the_same_keys(theirs, device, group):
            summed, extras = self._theirs.sum_over_ranks(theirs, device, group, add_up, True)
        else:
            summed, extras = add_up(theirs)
        ranks: list[Any] = [{}] * dist.get_world_size(group)
        if self._declared():
            dist.all_gather_object(ranks, dict(combine(self._declared(), ours)), group)
        return [*summed, *(marked(totals) for totals in ranks if totals)], extras

    def log_beside(self, outputs: Sequence[Output], reduce: Callable[[list[Output]], Any]) -> None:
        """`reduce` is given the other criterion's entries. A key that it logs stays its own."""
        theirs, ours = _apart(outputs)
        with fairseq_metrics().aggregate() as taken:
            reduce(theirs)
        statistics = []
        for statistic in self._declared():
            if not (keys := taken.keys() & statistic._log_keys()):
                statistics.append(statistic)
            elif keys - self._left_out:
                self._left_out |= keys
                logger.warning(f"the criterion logs {min(keys)} itself, so ours is left out")
        log(statistics, ours)

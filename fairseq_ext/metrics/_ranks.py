"""Making logging outputs fit fairseq's fast sync, which can only add values by position."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..functional import to_device
from ._reducer import PEAK_SUFFIX, ROWS_SUFFIX
from ._statistic import Totals, Values


class RankAlignment:
    """Gives every rank the same keys, in the same order and shapes, whatever its batches had."""

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}

    def align(
        self, totals: Totals, device: torch.device, group: dist.ProcessGroup
    ) -> dict[str, Tensor]:
        """This rank's one logging output for the sync. All ranks of `group` must call it.

        It is on the CPU, from where the sync sends all entries to `device` at once.
        """
        aligned = {}
        for key in self._keys_of_any_rank(totals, device, group):
            if key.endswith(PEAK_SUFFIX):
                # With a slot for each rank, adding up is gathering.
                entry = torch.zeros(dist.get_world_size(group), dtype=torch.float64, device="cpu")
                entry[dist.get_rank(group)] = totals.get(key, -torch.inf)
            elif key.endswith(ROWS_SUFFIX):
                parts: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(parts, totals.get(key), group)
                rows = torch.cat([part for part in parts if part is not None])
                entry = torch.zeros_like(rows) if dist.get_rank(group) else rows
            elif key in totals:
                entry = totals[key].contiguous()
            else:
                entry = torch.zeros(self._shapes[key], dtype=torch.float64, device="cpu")
            aligned[key] = entry
        return aligned

    @staticmethod
    def settle(summed: Values) -> dict[str, Tensor]:
        """The logging output of all ranks, from the sum of what `align` gave them."""
        return {
            key: value.max() if key.endswith(PEAK_SUFFIX) else value
            for key, value in summed.items()
        }

    def _keys_of_any_rank(
        self, totals: Values, device: torch.device, group: dist.ProcessGroup
    ) -> list[str]:
        # Names cross the network only in a step in which some rank has a new one.
        own = {key: tuple(totals[key].shape[key.endswith(ROWS_SUFFIX) :]) for key in totals}
        is_new = any(self._shapes.get(key) != shape for key, shape in own.items())
        flags = torch.tensor([is_new, *(key in own for key in self._shapes)], device="cpu")
        flags = to_device(flags.int(), device)
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
        any_new, *present = flags.tolist()
        if not any_new:
            return [key for key, somewhere in zip(self._shapes, present, strict=True) if somewhere]
        ranks: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(ranks, own, group)
        current: dict[str, tuple[int, ...]] = {}
        for shapes in ranks:
            for key, shape in shapes.items():
                if current.setdefault(key, shape) != shape:
                    raise ValueError(
                        f"the statistic {key!r} has shape {current[key]} on one rank and {shape} "
                        "on another; give it the same shape in every batch"
                    )
        self._shapes.update(current)
        return list(current)

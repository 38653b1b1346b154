"""What a loss must supply to run on the tile loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Stats = dict[str, Tensor]
"""Named per-row numbers. The last dimension of each tensor is the row."""

# A loss makes many passes over a block. On CPU they are fast while the block stays in cache;
# on a GPU the block only bounds the fp32 temporaries.
_CPU_BLOCK_ELEMENTS = 2**19
_GPU_BLOCK_ELEMENTS = 2**25


def spans(length: int, step: int) -> Iterator[slice]:
    """Cover `range(length)`. No rows give one empty span, so that results keep their shapes."""
    for start in range(0, max(length, 1), step):
        yield slice(start, min(start + step, length))


def select_rows(stats: Stats | None, rows: slice) -> Stats | None:
    return None if stats is None else {name: value[..., rows] for name, value in stats.items()}


def join_rows(parts: Sequence[Stats]) -> Stats:
    return {name: torch.cat([part[name] for part in parts], dim=-1) for name in parts[0]}


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Objective(ABC):
    """The per-row maths of one loss, with no knowledge of projections, autograd or ranks."""

    @abstractmethod
    def process(
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        """Measure a block of logits and, if asked, overwrite it with its gradient.

        Args:
            logits: `[views, rows, V]` in fp32 or fp64, free to be overwritten.
            rows: which rows of the whole problem these are.
            known: the final statistics of these rows, if an earlier pass made them.
            upstream: the gradient of each row's loss, or None to measure only.
        """

    @abstractmethod
    def evaluate(self, stats: Stats) -> Stats:
        """Turn the statistics of all rows into `loss` and other values to report, per row."""

    def for_merge(self, stats: Stats) -> Stats:
        """What this shard sends to the others."""
        return stats

    def merge(self, shards: Stats) -> Stats:
        """Combine statistics whose first dimension runs over vocabulary shards."""
        raise NotImplementedError(f"{type(self).__name__} does not support a sharded vocabulary")

    def process_tile(
        self, tile: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        """`process` for a whole tile of any floating dtype."""
        views, height, width = tile.shape
        budget = _CPU_BLOCK_ELEMENTS if tile.device.type == "cpu" else _GPU_BLOCK_ELEMENTS
        parts = []
        for span in spans(height, max(2, budget // max(1, views * width))):
            stored = tile[:, span]
            block = stored.to(accumulation_dtype(tile.dtype))
            parts.append(
                self.process(
                    block,
                    slice(rows.start + span.start, rows.start + span.stop),
                    select_rows(known, span),
                    None if upstream is None else upstream[span],
                )
            )
            if upstream is not None and block is not stored:
                stored.copy_(block)
        return join_rows(parts)

"""What a loss must supply to run on the tile loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .projection import LogitBounds

Stats = dict[str, Tensor]
"""Named per-row numbers. The last dimension of each tensor is the row."""

Process = Callable[[Tensor, slice, Stats | None, Tensor | None], Stats]
"""`Objective.process_in_blocks`, or `Objective.launch`."""

# A loss makes many passes over a block. On the CPU they are fast while the block stays in cache.
_CPU_BLOCK_ELEMENTS = 2**19
# On a GPU a block only bounds the fp32 temporaries, and each one costs launches.
_GPU_BLOCK_ELEMENTS = 2**24
_MOST_GPU_BLOCKS = 6
_SEARCH_RUN = 128


def spans(length: int, step: int) -> Iterator[slice]:
    """Cover `range(length)`. No rows give one empty span, so that results keep their shapes."""
    for start in range(0, max(length, 1), step):
        yield slice(start, min(start + step, length))


def block_spans(views: int, height: int, columns: int, device: torch.device) -> list[slice]:
    if device.type == "cpu":
        # Views with teachers make so many calls per block that a taller one pays.
        step = max(2, _CPU_BLOCK_ELEMENTS // (views * columns)) * (2 if views > 2 else 1)
    else:
        step = max(1, _GPU_BLOCK_ELEMENTS // (views * columns), -(-height // _MOST_GPU_BLOCKS))
    return list(spans(height, step))


def select_rows(stats: Stats | None, rows: slice | Tensor) -> Stats | None:
    return None if stats is None else {name: value[..., rows] for name, value in stats.items()}


def join_rows(parts: Sequence[Stats]) -> Stats:
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts], dim=-1) for name in parts[0]}


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def row_maximum(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum and its first index."""
    width = logits.shape[-1]
    if logits.device.type != "cpu" or width < 8 * _SEARCH_RUN:
        return logits.max(-1)
    # On CPU `amax` is vectorised and `max` is not: find the best run first, then search only it.
    runs = logits.unfold(-1, _SEARCH_RUN, _SEARCH_RUN).amax(-1)
    if width % _SEARCH_RUN:
        runs = torch.cat([runs, logits[..., -_SEARCH_RUN:].amax(-1, keepdim=True)], dim=-1)
    start = runs.argmax(-1).mul_(_SEARCH_RUN).clamp_(max=width - _SEARCH_RUN)
    maximum, offset = logits.gather(-1, start[..., None] + torch.arange(_SEARCH_RUN)).max(-1)
    return maximum, start + offset


def sum_exp_of(probabilities: Tensor, argmax: Tensor) -> Tensor:
    """The sum of exp(logit - max) is the reciprocal of the highest probability."""
    return probabilities.gather(-1, argmax[..., None]).squeeze(-1).reciprocal_()


class Objective(ABC):
    """The per-row maths of one loss, with no knowledge of projections, autograd or ranks."""

    has_kernel: ClassVar[bool] = False
    """Whether it implements `launch`."""

    @property
    def variant(self) -> tuple[object, ...]:
        """What its kernels are compiled for. Each variant is checked at its first use."""
        return ()

    @abstractmethod
    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        """Measure a block of logits and, if asked, overwrite it with its gradient.

        Args:
            logits: `[views, rows, columns]`, of any floating dtype. A few columns of -inf may
                follow the last class; what is written there is never read.
            rows: which rows of the whole problem these are.
            saved_stats: the final statistics of these rows, if an earlier pass made them.
            upstream: the gradient of each row's loss. With None, leave the logits fit for a
                second call.
        """

    @abstractmethod
    def evaluate(self, stats: Stats) -> Stats:
        """Turn the statistics of all rows into `loss` and other values to report, per row."""

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        """What `process` does, for a whole contiguous tile, in Triton kernels."""
        raise NotImplementedError

    def gradient_bound(self, logits: LogitBounds) -> float | Tensor | None:
        """At least the magnitude of any logit's gradient, if that is known beforehand."""
        return None

    def for_merge(self, stats: Stats) -> Stats:
        """What this shard sends to the others."""
        return stats

    def merge(self, shards: Stats) -> Stats:
        """Combine statistics whose first dimension runs over vocabulary shards."""
        raise NotImplementedError(f"{type(self).__name__} does not support a sharded vocabulary")

    def process_in_blocks(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        """`process` for a whole tile."""
        views, height, columns = tile.shape
        blocks = block_spans(views, height, columns, tile.device)
        parts = (
            self.process(
                tile[:, span],
                slice(rows.start + span.start, rows.start + span.stop),
                select_rows(saved_stats, span),
                None if upstream is None else upstream[span],
            )
            for span in blocks
        )
        if tile.device.type != "cpu":
            measured = list(parts)
            return saved_stats or join_rows(measured)
        # Small results that outlived their block would break up the heap for its temporaries.
        stats: Stats = {}
        for span, part in zip(blocks, parts, strict=True):
            for name, value in part.items():
                if name not in stats:
                    stats[name] = value.new_empty((*value.shape[:-1], height))
                stats[name][..., span] = value
        return stats

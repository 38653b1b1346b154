"""The tile loop that every loss shares: project, measure, differentiate, project back.

There are two ways to the gradients, and both take three matrix products where they can.

- In the backward pass, where the loss scale is known. The forward pass keeps a few numbers per row
  and its last tile, so only the other tiles, if there are any, are projected twice.
- In the forward pass, for a summed loss. They wait in fp32 for the backward pass to scale them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._parallel import VocabShard
from .backends import choose_backend
from .objective import Objective, Stats, accumulation_dtype, join_rows, select_rows, spans
from .products import Gradients, Projector, fp16_products_reach_fp32, padded_width
from .projection import LogitBounds, Projection

# Logits per tile, and the fewest and most rows. Short tiles starve the matrix products, and past
# the upper bound they get no faster.
_CPU_TILE = (2**24, 128, 512)
# Bytes per tile, and the fewest rows over all views. Every tile reads and writes the weight's fp32
# gradient, which would take longer than the product itself below about a thousand rows.
_GPU_TILE = (2**29, 2048)
# The largest power of two in fp16. It leaves a factor of two for rounding.
_FP16_EXPONENT = 15


def _default_tile_rows(count: int, views: int, vocab_size: int, dim: int, like: Tensor) -> int:
    if like.device.type == "cpu":
        logits, fewest, most = _CPU_TILE
        # Each tile reads the weight twice and rewrites its gradient, which only many rows repay.
        # So with a large vocabulary a tile may be twice the weight's size.
        height = max(logits // vocab_size, min(most, 2 * dim))
        rows = min(most, max(fewest, height // views // 64 * 64))
        if height > logits // vocab_size and count > rows and 0 < count % rows <= rows // 8:
            rows = -(-count // (count // rows))  # a short last tile would cost those passes too
        # Each tile packs every weight anew, so two views with a teacher gain from taller ones.
        return 2 * rows if views > 2 else rows
    size, fewest = _GPU_TILE
    most = max(size // (views * vocab_size * like.element_size()), fewest // views)
    # Equal tiles, since a short last one would cost as much traffic as a tall one.
    tiles = max(1, -(-count // most))
    return max(1, -(-count // tiles))


def is_one_tile(count: int, weight: Tensor) -> bool:
    return count <= _default_tile_rows(count, 1, weight.shape[0], weight.shape[1], weight)


@dataclass(frozen=True)
class TileJob:
    """Everything about one call but the tensors that get a gradient."""

    objective: Objective
    index: Tensor
    _: KW_ONLY
    dtype: torch.dtype
    summed: bool
    differentiable: bool = True
    backend: str = "auto"
    tile_rows: int | None = None
    shard: VocabShard | None = None
    teachers: Sequence[Projection] = ()
    weights: Tensor | None = None


class Tiles:
    """One buffer that holds each tile of a projection's logits in turn."""

    def __init__(self, job: TileJob, projection: Projection) -> None:
        self._job, self._projection = job, projection
        self._projector = Projector(projection, job.dtype)
        self._teachers = [Projector(teacher, job.dtype) for teacher in job.teachers]
        self._views = len(projection.views) + len(job.teachers)
        count, like = len(job.index), job.index.new_empty(0, dtype=job.dtype)
        # Sized by the whole vocabulary, so that a shard's tile shrinks with its weight.
        vocab_size = projection.width if job.shard is None else job.shard.vocab_size
        dim = 0 if projection.weight is None else projection.weight.shape[1]
        step = job.tile_rows or _default_tile_rows(count, self._views, vocab_size, dim, like)
        self._spans = list(spans(count, step))
        columns = padded_width(projection.width, like)
        self._buffer = like.new_empty((self._views, min(step, count), columns))
        self._held_rows: slice | None = None
        self._process = choose_backend(job.objective, job.backend, self._buffer, projection.width)

    def __len__(self) -> int:
        return len(self._spans)

    def _logits(self, rows: slice) -> Tensor:
        index, own, width = (
            self._job.index[rows],
            len(self._projection.views),
            self._projection.width,
        )
        shape = torch.Size((self._views, len(index), self._buffer.shape[-1]))
        tile = self._buffer.view(-1)[: shape.numel()].view(shape)
        if rows != self._held_rows:
            self._projector.project(tile[:own, :, :width], index)
            for slot, teacher in enumerate(self._teachers, own):
                teacher.project(tile[slot : slot + 1, :, :width], index)
            if shape[-1] > width:
                tile[..., width:].fill_(-torch.inf)
            self._held_rows = rows
        return tile

    def only_tile(self) -> Tensor:
        """`[rows, V]`, of the first view."""
        (rows,) = self._spans
        return self._logits(rows)[0, :, : self._projection.width]

    def measure(self) -> Stats:
        return join_rows([self._process(self._logits(r), r, None, None) for r in self._spans])

    def differentiate(
        self, wanted: Sequence[bool], saved_stats: Stats | None, upstream: Tensor
    ) -> tuple[Stats, list[Tensor | None]]:
        index, weights, projection = self._job.index, self._job.weights, self._projection
        upstream = upstream.expand(len(index)) if weights is None else upstream * weights
        gradients = Gradients(
            self._projector,
            wanted,
            widen_views=saved_stats is None,
            widen_parameters=saved_stats is None or len(self._spans) > 1,
        )
        parts = []
        # The last tile first: the forward pass may have left it in the buffer.
        for rows in reversed(self._spans):
            tile = self._logits(rows)
            parts.append(self._process(tile, rows, select_rows(saved_stats, rows), upstream[rows]))
            self._held_rows = None
            gradients.add(tile[: len(projection.views), :, : projection.width], index[rows])
        return saved_stats or join_rows(parts[::-1]), gradients.tensors

    def forward_scale(self) -> Tensor | None:
        """The factor under which the forward pass makes the gradients, or None if it does not."""
        job, projection = self._job, self._projection
        # A shard lacks the normaliser until every tile is done, and no rows have no bound.
        if not job.summed or job.shard is not None or not len(job.index):
            return None
        wide = accumulation_dtype(job.dtype)
        # In half precision the waiting gradients are twice the size, so it must save something:
        # a second projection, or PyTorch's many passes over two views.
        many_passes = self._views > 1 and self._process != job.objective.launch
        saves = projection.weight is not None and (len(self._spans) > 1 or many_passes)
        if job.dtype != wide and not saves:
            return None
        if job.dtype != torch.float16:
            return job.index.new_ones((), dtype=wide)
        # Small fp16 gradients vanish unless they are scaled up, and only the backward pass knows
        # the trainer's scale. So take the highest at which no logit's gradient can overflow.
        if not fp16_products_reach_fp32(job.index.device):
            return None
        bound = job.objective.gradient_bound(LogitBounds(projection, job.index))
        if bound is None:
            return None
        bound = bound if job.weights is None else bound * job.weights.abs().max()
        exponent = (job.index.new_zeros((), dtype=wide) + bound).log2_().ceil_()
        return (_FP16_EXPONENT - exponent.clamp_(min=-_FP16_EXPONENT)).exp2_()

"""Cross-entropy and the two-view KL with their passes over a tile done by Triton kernels."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from . import _kernels
from ._objective import Objective, Stats
from ._softmax import CrossEntropy
from ._two_view import TwoView

MAX_BLOCK = 4096


class TritonObjective(Objective):
    """Keeps the statistics of `eager`, which still does everything that is per row."""

    def __init__(self, eager: CrossEntropy) -> None:
        self._eager = eager

    def evaluate(self, stats: Stats) -> Stats:
        return self._eager.evaluate(stats)

    def for_merge(self, stats: Stats) -> Stats:
        return self._eager.for_merge(stats)

    def merge(self, shards: Stats) -> Stats:
        return self._eager.merge(shards)

    def process_tile(
        self, tile: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        if not tile.numel():
            return self._eager.process_tile(tile, rows, known, upstream)
        # Triton launches on the current device, whatever device its arguments are on.
        with torch.cuda.device(tile.device) if tile.is_cuda else nullcontext():
            return self.process(tile, rows, known, upstream)

    def process(
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        block = min(MAX_BLOCK, triton.next_power_of_2(logits.shape[-1]))
        launch = {"BLOCK": block, "num_warps": max(1, block // 512)}
        stats = known or self._measure(logits, rows, launch)
        if upstream is not None:
            self._differentiate(logits, rows, stats, upstream, launch)
        return stats

    def _measure(self, tile: Tensor, rows: slice, launch: dict[str, Any]) -> Stats:
        eager, (views, height, width) = self._eager, tile.shape
        peak, total, spread = (
            tile.new_empty((views, height), dtype=torch.float32) for _ in range(3)
        )
        best = torch.empty_like(peak, dtype=torch.long)
        _kernels.measure_softmax[(views * height,)](
            tile, width, peak, best, total, spread, SMOOTH=bool(eager.targets.off), **launch
        )
        stats = {
            "peak": peak,
            "total": total,
            "best": best[: eager.scored],
            "picked": tile[: eager.scored].gather(-1, eager.column[:, rows]).squeeze(-1).float(),
            "spread": spread[: eager.scored],
        }
        if views == 2:
            stats.update(kl=torch.empty_like(peak[0]), mean_gap=torch.empty_like(peak[0]))
            _kernels.measure_divergence[(height,)](
                tile, width, height, peak, total, stats["kl"], stats["mean_gap"], **launch
            )
        return stats

    def _differentiate(
        self, tile: Tensor, rows: slice, stats: Stats, upstream: Tensor, launch: dict[str, Any]
    ) -> None:
        eager, (views, height, width) = self._eager, tile.shape
        if isinstance(eager, TwoView):
            factors = eager.gradient_factors(stats, rows, upstream)
        else:
            factors = (eager.softmax_weight(stats, upstream), upstream, upstream)
        # A target that another shard holds falls outside the columns.
        columns = eager.targets.classes[rows] - eager.targets.start
        per_row = (
            value.contiguous() for value in (stats["peak"], stats["total"], *factors, columns)
        )
        on, off = float(eager.targets.on), float(eager.targets.off)
        _kernels.write_gradient[(height,)](
            tile, width, height, *per_row, on, off, VIEWS=views, SCORED=eager.scored, **launch
        )

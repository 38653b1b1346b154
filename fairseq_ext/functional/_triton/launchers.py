"""From a tile, `[views + teachers, rows, columns]`, to the kernels' arguments."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each thread has two 16-byte loads in flight per view. One shape serves every vocabulary, so the
# kernel that passed the first-use check is the only one that runs.
_LANES, _WARPS = 512, 8
_thread = threading.local()


def _bind_context(tile: Tensor) -> None:
    """Triton 3.0 and 3.1 fail in a thread, such as autograd's, that has made no CUDA call yet."""
    devices = vars(_thread).setdefault("devices", set())
    if tile.is_cuda and tile.device not in devices:
        tile.new_zeros(1)
        devices.add(tile.device)


def _launch(name: str, programs: int, tile: Tensor, *arguments: Any, **settings: Any) -> None:
    from . import kernels

    vector = 16 // tile.element_size()
    # Triton launches on the current device, whatever device its arguments are on.
    with torch.cuda.device(tile.device) if tile.is_cuda else nullcontext():
        _bind_context(tile)
        getattr(kernels, name)[(programs,)](
            tile,
            tile.shape[-1] // vector,
            *arguments,
            **settings,
            LANES=_LANES,
            VECTOR=vector,
            num_warps=_WARPS,
            # With fused multiply-adds, the gradients of two equal views would not cancel exactly.
            enable_fp_fusion=name == "measure_divergences",
        )


class Kernels(NamedTuple):
    """The kernels of one mix of views and teachers. The default is that of a plain softmax."""

    views: int = 1
    scored: int = 1
    teachers: int = 0
    temperature: float = 1.0
    divergence: str = "forward"

    @property
    def settings(self) -> dict[str, Any]:
        """What they are compiled for."""
        return {
            "VIEWS": self.views,
            "SCORED": self.scored,
            "TEACHERS": self.teachers,
            "DIVERGENCE": self.divergence if self.teachers else "forward",
            "SOFT": self._soft,
        }

    @property
    def _soft(self) -> bool:
        return self.teachers > 0 and self.temperature != 1

    @property
    def _rate(self) -> float:
        return math.log2(math.e) / self.temperature

    def measure(self, tile: Tensor, width: int, target_columns: Tensor) -> dict[str, Tensor]:
        """The softmax's statistics for every view and teacher, and the divergences per position."""
        planes, height, _ = tile.shape
        per_plane = tile.new_empty((5, planes, height), dtype=torch.float32)
        max_logit, sum_exp, target_logit, shifted_sum, soft_sum_exp = per_plane
        soft_sum_exp = soft_sum_exp if self._soft else sum_exp
        argmax = torch.empty_like(max_logit, dtype=torch.long)
        stats = {
            "max_logit": max_logit,
            "argmax": argmax,
            "sum_exp": sum_exp,
            "target_logit": target_logit,
            "shifted_sum": shifted_sum,
        }
        arguments = (height, width, target_columns, *stats.values(), soft_sum_exp, self._rate)
        _launch("measure_softmax", planes * height, tile, *arguments, SOFT=self._soft)
        if planes == 1:
            return stats
        per_position = tile.new_empty((3 + self.scored, height), dtype=torch.float32)
        (kl, mean_gap, teacher_kl), mean_ratio = per_position[:3], per_position[3:]
        inputs = (height, max_logit, sum_exp, soft_sum_exp, self._rate)
        outputs = (kl, mean_gap, mean_ratio if self.teachers else kl, teacher_kl)
        _launch("measure_divergences", height, tile, *inputs, *outputs, **self.settings)
        if self.views == 2:
            stats.update(kl=kl, mean_gap=mean_gap)
        if self.teachers:
            stats.update(soft_sum_exp=soft_sum_exp, teacher_kl=teacher_kl)
        if self.teachers and self.divergence != "forward":
            stats.update(mean_ratio=mean_ratio)
        return stats

    def write_gradient(
        self,
        tile: Tensor,
        stats: Mapping[str, Tensor],
        upstream: Tensor,
        classes: Tensor,
        first_class: int,
        smoothing: tuple[float, float, float],
        weights: tuple[float, float, float],
        offsets: Tensor | None = None,
    ) -> None:
        """Overwrite the views.

        Args:
            smoothing: the target's probability, each other class's, and the z-loss.
            weights: those of the cross-entropy, of the views' KL, and of the teachers' pull.
            offsets: for each row, what every logit's gradient gets besides.
        """
        max_logit = stats["max_logit"].contiguous()
        # The kernel never reads the statistics of a term that is off.
        sum_exp, soft_sum_exp, *divergences = (
            stats.get(name, max_logit).contiguous()
            for name in ("sum_exp", "soft_sum_exp", "kl", "mean_gap", "mean_ratio")
        )
        height = tile.shape[1]
        measured = (height, max_logit, sum_exp, soft_sum_exp, self._rate, *divergences)
        given = (upstream, upstream.stride(0), classes, first_class)
        numbers = map(float, (*smoothing, *weights))
        added = max_logit if offsets is None else offsets
        settings = {"OFFSET": offsets is not None, **self.settings}
        _launch("write_gradient", height, tile, *measured, *given, *numbers, added, **settings)


def measure_sigmoid(tile: Tensor, matches: Tensor) -> Tensor:
    losses = tile.new_empty(tile.shape[1], dtype=torch.float32)
    _launch("measure_sigmoid", len(losses), tile, matches, losses)
    return losses


def write_sigmoid_gradient(tile: Tensor, matches: Tensor, upstream: Tensor) -> None:
    _launch("write_sigmoid_gradient", len(matches), tile, matches, upstream, upstream.stride(0))

"""From a tile, `[views, rows, columns]`, and its statistics to the kernels' arguments."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .._engine import Stats, Targets

# Each thread has two 16-byte loads in flight per view. One shape serves every vocabulary, so the
# kernel that passed the first-use check is the only one that runs.
_LANES, _WARPS = 512, 8


def _launch(name: str, programs: int, tile: Tensor, *arguments: Any) -> None:
    from . import kernels

    vector = 16 // tile.element_size()
    # Triton launches on the current device, whatever device its arguments are on.
    with torch.cuda.device(tile.device) if tile.is_cuda else nullcontext():
        getattr(kernels, name)[(programs,)](
            tile,
            tile.shape[-1] // vector,
            *arguments,
            LANES=_LANES,
            VECTOR=vector,
            num_warps=_WARPS,
        )


def _per_row(tile: Tensor, *shape: int) -> Tensor:
    return tile.new_empty((*shape, tile.shape[1]), dtype=torch.float32)


def measure_softmax(tile: Tensor, targets: Targets, rows: slice, scored: int) -> Stats:
    views, height, _ = tile.shape
    max_logit, sum_exp, target_logit, shifted_sum = _per_row(tile, 4, views)
    argmax = torch.empty_like(max_logit, dtype=torch.long)
    inputs = (height, targets.width, targets.columns[rows])
    outputs = (max_logit, argmax, sum_exp, target_logit, shifted_sum)
    _launch("measure_softmax", views * height, tile, *inputs, *outputs)
    return {
        "max_logit": max_logit,
        "argmax": argmax,
        "target_logit": target_logit[:scored],
        **({"shifted_sum": shifted_sum[:scored]} if targets.off else {}),
        "sum_exp": sum_exp,
    }


def measure_two_views(tile: Tensor, targets: Targets, rows: slice, scored: int) -> Stats:
    stats, height = measure_softmax(tile, targets, rows, scored), tile.shape[1]
    kl, mean_gap = _per_row(tile, 2)
    inputs = (height, stats["max_logit"], stats["sum_exp"])
    _launch("measure_divergence", height, tile, *inputs, kl, mean_gap)
    return {**stats, "mean_gap": mean_gap, "kl": kl}


def measure_distillation(tile: Tensor, targets: Targets, rows: slice, temperature: float) -> Stats:
    stats, height = measure_softmax(tile, targets, rows, 1), tile.shape[1]
    sums, kl = _per_row(tile, 2), _per_row(tile)
    arguments = (height, stats["max_logit"], sums, kl, 1 / temperature)
    _launch("measure_distillation", height, tile, *arguments)
    return {**stats, "sum_exp": stats["sum_exp"][:1], "soft_sum_exp": sums, "kl": kl}


def _gradient(
    name: str,
    tile: Tensor,
    targets: Targets,
    rows: slice,
    stats: Stats,
    upstream: Tensor,
    *own: Any,
) -> None:
    """Overwrite the tile. Every gradient kernel starts with the cross-entropy's arguments."""
    smoothing = map(float, (targets.on, targets.off, targets.z_loss))
    arguments = (
        *(upstream, upstream.stride(0), targets.classes[rows], targets.start, *smoothing),
        *(stats["max_logit"].contiguous(), stats["sum_exp"].contiguous(), *own),
    )
    _launch(name, tile.shape[1], tile, *arguments)


def cross_entropy_gradient(
    tile: Tensor, targets: Targets, rows: slice, stats: Stats, upstream: Tensor
) -> None:
    _gradient("cross_entropy_gradient", tile, targets, rows, stats, upstream)


def two_view_gradient(
    tile: Tensor,
    targets: Targets,
    rows: slice,
    stats: Stats,
    upstream: Tensor,
    scored: int,
    kl_weight: float,
) -> None:
    own = (tile.shape[1], stats["kl"], stats["mean_gap"], scored, float(kl_weight))
    _gradient("two_view_gradient", tile, targets, rows, stats, upstream, *own)


def distillation_gradient(
    tile: Tensor,
    targets: Targets,
    rows: slice,
    stats: Stats,
    upstream: Tensor,
    alpha: float,
    temperature: float,
) -> None:
    own = (tile.shape[1], stats["soft_sum_exp"].contiguous(), float(alpha), 1 / temperature)
    _gradient("distillation_gradient", tile, targets, rows, stats, upstream, *own)

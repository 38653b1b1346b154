"""Choosing what does the arithmetic on a tile."""

from __future__ import annotations

import importlib.util
import os

import torch
from torch import Tensor

from .first_use import kernels_agree
from .objective import Objective, Process

BACKENDS = ("auto", "torch", "triton")
# Elsewhere Triton has only its interpreter, which is for tests.
_KERNEL_DEVICE = "cuda"


def triton_obstacle(device_type: str) -> str | None:
    """Why the Triton kernels cannot run on this kind of device, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if device_type != _KERNEL_DEVICE and os.environ.get("TRITON_INTERPRET") != "1":
        return f"Triton needs a CUDA device, and this is on the {device_type.upper()}"
    return None


def _obstacle(objective: Objective, tile: Tensor) -> str | None:
    if not objective.has_kernel:
        return "this loss has no kernel"
    if tile.dtype == torch.float64:
        return "the kernels take fp16, bf16 and fp32, not fp64"
    return triton_obstacle(tile.device.type)


def choose_backend(objective: Objective, backend: str, tile: Tensor, width: int) -> Process:
    """How to process tiles like `tile`, whose first `width` columns are classes."""
    if backend == "triton":
        if obstacle := _obstacle(objective, tile):
            raise ValueError(f'backend="triton" cannot run: {obstacle}; use backend="auto"')
        use_kernels = tile.numel() > 0
    else:
        use_kernels = (
            backend == "auto"
            and tile.device.type == _KERNEL_DEVICE
            and tile.numel() > 0
            and not _obstacle(objective, tile)
            and kernels_agree(objective, tile, width)
        )
    return objective.launch if use_kernels else objective.process_in_blocks

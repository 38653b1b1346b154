"""Choosing what does the arithmetic on a tile."""

from __future__ import annotations

import importlib.util
import os

import torch

from ._objective import Objective
from ._softmax import CrossEntropy
from ._two_view import TwoView

BACKENDS = ("auto", "torch", "triton")


def triton_obstacle(device_type: str) -> str | None:
    """Why the Triton kernels cannot run on this kind of device, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"Triton needs a CUDA device, and this is on the {device_type.upper()}"
    return None


def on_backend(
    objective: Objective, backend: str, device: torch.device, dtype: torch.dtype
) -> Objective:
    # "auto" stays with PyTorch until `make gpu-check` has shown the kernels right and faster.
    if backend != "triton":
        return objective
    obstacle = triton_obstacle(device.type)
    if dtype == torch.float64:
        obstacle = obstacle or "the kernels take fp16, bf16 and fp32, not fp64"
    if (
        obstacle
        or not isinstance(objective, CrossEntropy)
        or type(objective) not in (CrossEntropy, TwoView)
    ):
        obstacle = obstacle or "this loss has no kernel"
        raise ValueError(f'backend="triton" cannot run: {obstacle}; use backend="auto"')
    from ._triton import TritonObjective

    return TritonObjective(objective)

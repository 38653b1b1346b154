"""Argument checks whose errors name the argument and its value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._host import to_device
from .objective import accumulation_dtype
from .projection import Projection


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_range(
    name: str,
    value: float,
    low: float = 0,
    high: float = math.inf,
    *,
    open_low: bool = False,
    open_high: bool = False,
) -> None:
    """Require a finite `value` between `low` and `high`."""
    above = value > low if open_low else value >= low
    below = value < high if open_high else value <= high
    if above and below and math.isfinite(value):
        return
    if math.isinf(high):
        allowed = f"finite and {'greater than' if open_low else 'at least'} {low}"
    else:
        allowed = f"in {'(' if open_low else '['}{low}, {high}{')' if open_high else ']'}"
    raise ValueError(f"{name} must be {allowed}, got {value}")


def check_projection(projection: Projection, names: Sequence[str]) -> None:
    """`names` are what the caller calls the views."""
    first, weight, bias = projection.views[0], projection.weight, projection.bias
    for name, view in zip(names, projection.views, strict=True):
        if view.dim() == 0 or not view.is_floating_point():
            raise ValueError(
                f"{name} must be a floating-point tensor with at least one dimension, "
                f"got {view.dtype} of shape {tuple(view.shape)}"
            )
        if view.shape != first.shape:
            raise ValueError(
                f"{names[0]} has shape {tuple(first.shape)} but {name} has shape "
                f"{tuple(view.shape)}; they must match"
            )
    if weight is not None and (weight.dim() != 2 or weight.shape[1] != first.shape[-1]):
        raise ValueError(
            f"weight must have shape [V, {first.shape[-1]}] to match {names[0]} of shape "
            f"{tuple(first.shape)}, got {tuple(weight.shape)}"
        )
    if projection.width == 0:
        raise ValueError(f"{names[0] if weight is None else 'weight'} must have at least one class")
    if bias is not None and bias.shape != (projection.width,):
        raise ValueError(f"bias must have shape ({projection.width},), got {tuple(bias.shape)}")
    for name, tensor in zip((*names, "weight", "bias"), projection.tensors, strict=True):
        if tensor is None:
            continue
        if tensor.device != first.device:
            raise ValueError(f"{names[0]} is on {first.device} but {name} is on {tensor.device}")
        if Projection((tensor,), weight).logit_dtype() != projection.logit_dtype():
            raise ValueError(
                f"{names[0]} is {first.dtype} but {name} is {tensor.dtype}; "
                "cast one of them or use torch.autocast"
            )


def check_target(target: Tensor, view: Tensor, name: str) -> None:
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise ValueError(f"target must hold integer class indices, got {target.dtype}")
    if target.shape != view.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(view.shape[:-1])} to match {name} of shape "
            f"{tuple(view.shape)}, got {tuple(target.shape)}"
        )
    if target.device != view.device and not target.is_cpu:
        raise ValueError(f"{name} is on {view.device} but target is on {target.device}")


def checked_weights(
    name: str, weights: Tensor | None, shape: torch.Size, like: Tensor
) -> Tensor | None:
    """One for each place in `shape`, on the device of `like`, in at least fp32."""
    if weights is None:
        return None
    fits = (size in (1, whole) for size, whole in zip(weights.shape, shape, strict=False))
    # Broadcasting from the right would spread a batch's weights along its sentences, if it could.
    if weights.dim() != len(shape) or not all(fits):
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, or 1 in place of a size, got "
            f"{tuple(weights.shape)}"
        )
    if weights.requires_grad:
        raise ValueError(
            f'{name} gets no gradient; detach it, or multiply the losses of reduction="none" by it'
        )
    dtype = accumulation_dtype(like.dtype)
    return to_device(weights.to(dtype), like.device).expand(shape)

"""A projection's weight as it was when the projection was made, copied only if need be."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

borrowed: Any = WeakTensorKeyDictionary()
"""The aliases that still share their weight's memory, each with the version that it had."""


class _Alias(torch.autograd.Function):
    """Not a view, so that it can be given other memory. `weight.data = ...` leaves it alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def borrow(weight: Tensor) -> Tensor:
    _copy_before_steps()
    alias = _Alias.apply(weight)
    borrowed[alias] = weight.detach(), _version(weight)
    return alias


def copy(alias: Tensor) -> None:
    """Before its weight is written to."""
    check_unchanged(alias)
    alias.data = alias.data.clone()
    del borrowed[alias]


def _has_changed(alias: Tensor) -> bool:
    return alias in borrowed and _version(borrowed[alias][0]) != borrowed[alias][1]


def check_unchanged(alias: Tensor) -> None:
    if _has_changed(alias):
        raise RuntimeError(
            "these logits were never built, and their projection's weight has changed since; use "
            "them before it does, or train with the criterion's name without fused_"
        )


@cache
def _copy_before_steps() -> None:
    """Logits that someone has kept may outlive the update."""

    def before_step(*_: Any) -> None:
        for alias in list(borrowed):
            if not _has_changed(alias):
                copy(alias)

    register_optimizer_step_pre_hook(before_step)

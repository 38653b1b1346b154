"""A projection's weight as it was when the projection was made, copied only if need be."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

borrowed: Any = WeakValueDictionary()
"""The aliases that still share their weight's memory. `_lender` is that and its version."""


class _Alias(torch.autograd.Function):
    """Not a view, so that it can be given other memory. `weight.data = ...` leaves it alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def borrow(weight: Tensor) -> Tensor:
    alias = _Alias.apply(weight)
    alias._lender, borrowed[id(alias)] = (weight.detach(), version_of(weight)), alias
    return alias


def aliases() -> list[Tensor]:
    # One atomic read, since other threads add theirs.
    return [alias for ref in borrowed.valuerefs() if (alias := ref()) is not None]


def has_changed(alias: Any) -> bool:
    """FSDP frees a weight with no change to its version."""
    if id(alias) not in borrowed:
        return False
    weight, version = alias._lender
    with torch._C.DisableTorchFunction():
        return version_of(weight) != version or not weight.untyped_storage().nbytes()


def copy(alias: Any) -> None:
    """Before its weight is written to."""
    if not has_changed(alias) and borrowed.pop(id(alias), None) is not None:
        with torch.inference_mode(alias.is_inference()):
            alias.data = alias.data.clone()
        del alias._lender


def check_unchanged(alias: Tensor) -> None:
    if has_changed(alias):
        raise RuntimeError(
            "these logits were never built, and their projection's weight has changed since; use "
            "them before it does, or train with the criterion's name without fused_"
        )

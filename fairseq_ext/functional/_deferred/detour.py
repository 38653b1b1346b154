"""A use's gradient goes round the logits, unless something wants theirs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import is_last_backward
from .dispatch import Unbuilt, place_of
from .normalizer import Held
from .tape import below_autograd


class Anchor(torch.autograd.Function):
    """Zeros that take no room, whose gradient is that of the logits as they are now."""

    @staticmethod
    def forward(ctx: Any, x: Unbuilt) -> Tensor:
        ctx.set_materialize_grads(False)
        zero = torch.zeros((), dtype=x.dtype, device=x.device)
        return zero.expand(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor, held: Held) -> Tensor:
        ctx.held = held
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(anchor)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (anchor,), held, twice = ctx.saved_tensors, ctx.held, torch.is_grad_enabled()
        if not hasattr(held, "tape"):
            return gradient, None, None
        tape = held.tape.whole
        # A hook builds the logits, and logits that are built have a backward pass of their own.
        if tape.steps and not twice:
            tape.release_after(ctx, tape.held[held])
            return gradient, None, None
        gradient = None if gradient is None else _through_logits(held, anchor, gradient, twice)
        if is_last_backward(ctx):
            vars(held).clear()
        return None, gradient, None


def _through_logits(held: Held, anchor: Tensor, gradient: Tensor, twice: bool) -> Tensor:
    # Projected again, since anything may have been written to the logits themselves.
    with below_autograd(anchor.device):
        values = held.recipe and held.place.view_of(held.recipe.values(anchor.dtype))
    with torch.enable_grad():
        result = held.use(anchor if values is None else values + anchor)
    return torch.autograd.grad(result, anchor, gradient, create_graph=twice)[0]


def linked(result: Tensor, x: Unbuilt, use: Callable[[Tensor], Tensor], is_linear: bool) -> Tensor:
    """`result`, which is `use(x)`. The gradient of a linear use needs no values."""
    tape, recipe = x._memory.tape, x._memory.recipe
    assert recipe is not None
    held = Held(tape=tape, place=place_of(x), recipe=None if is_linear else recipe, use=use)
    tape.held[held] = recipe.source.roots
    return _Detour.apply(result, Anchor.apply(x), held)

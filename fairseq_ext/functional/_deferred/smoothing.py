"""fairseq's `label_smoothed_nll_loss` as one use, which knows its gradient early.

Its `gather` and `sum` would each be answered, but all tiles but the last would be projected twice.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._cross_entropy import linear_cross_entropy
from .._engine import is_one_tile, not_compiled, without_autocast
from .normalizer import Held
from .tensor import answer, is_deferred
from .uses import Logits, is_index


class _OnDemand(torch.autograd.Function):
    """`value`, which is `held.function(*inputs)`. That is called only if its gradient is wanted."""

    @staticmethod
    def forward(ctx: Any, held: Held, value: Tensor, *inputs: Any) -> Tensor:
        ctx.held = held
        ctx.set_materialize_grads(False)
        vars(held).update(inputs=inputs)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * 5
        held, wanted = ctx.held, ctx.needs_input_grad[2:]
        held.check()
        inputs: list[Any] = [
            x if x is None else x.detach().requires_grad_(x.requires_grad) for x in held.inputs
        ]
        with torch.enable_grad(), without_autocast(upstream.device):
            loss = held.function(*inputs).loss
        found = iter(torch.autograd.grad(loss, list(compress(inputs, wanted)), upstream))
        return None, None, *(next(found) if own else None for own in wanted)


def _use(
    over: str, x: Logits, target: Tensor, epsilon: float, ignore_index: int
) -> tuple[Tensor, Tensor] | None:
    grid = x.grid
    target = target.squeeze(-1) if target.dim() == x.ndim else target
    fits = grid.recipe.normalized and x.is_axis(-1) and is_index(target, grid.shape, x)
    # The engine waits for a device, and one tile is kept for the backward pass anyway.
    if not fits or not x.source.is_alone or is_one_tile(grid.size, x.source.linear.weight):
        return None

    def score(features: Tensor, weight: Tensor, bias: Any, epsilon: float) -> Any:
        return linear_cross_entropy(
            features,
            weight,
            target,
            bias=bias,
            label_smoothing=epsilon,
            smooth_over=over,
            ignore_index=ignore_index,
            reduction="sum",
        )

    linear = grid.linear()
    out, held = score(*linear, epsilon), Held(function=partial(score, epsilon=0.0))
    x.hold(held)
    nll = _OnDemand.apply(held, out.nll, *linear)
    dtype = x.widens(torch.sum)
    return out.loss.to(dtype), nll.to(dtype)


_USES = {over: partial(_use, over) for over in ("all", "others")}


@not_compiled
def smoothed_nll_loss(
    stock: Callable[..., Any],
    smooth_over: str,
    lprobs: Tensor,
    target: Tensor,
    epsilon: float,
    ignore_index: int | None = None,
    reduce: bool = True,
) -> Any:
    """What `stock` gives for the later arguments. `smooth_over` says how it smooths."""
    args = lprobs, target, epsilon, ignore_index
    # `gather` refuses a negative target, though it be ignored.
    ignores = isinstance(ignore_index, int) and ignore_index >= 0
    is_usual = reduce and ignores and isinstance(epsilon, int | float) and is_deferred(lprobs)
    result = None
    if is_usual and torch.is_grad_enabled():
        result = answer(stock, _USES[smooth_over], args)
    return result or stock(*args, reduce)

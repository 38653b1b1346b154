"""The fused losses against the plain formulas, on whatever device is at hand."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._cross_entropy import linear_cross_entropy
from ._engine import accumulation_dtype
from ._two_views import linear_two_view_loss

# By how much our error may exceed the plain formula's in the same dtype, relative to the result.
ALLOWANCE = {torch.float32: 5e-4, torch.float16: 1e-3, torch.bfloat16: 1e-2}
_SMOOTHING = 0.1


def _plain(target: Tensor, weight: Tensor, *views: Tensor) -> Tensor:
    wide = accumulation_dtype(weight.dtype)
    a, *others = (F.linear(view, weight).to(wide).log_softmax(-1) for view in views)
    losses = F.cross_entropy(a, target, label_smoothing=_SMOOTHING, reduction="none")
    for b in others:
        losses = losses + ((a.exp() - b.exp()) * (a - b)).sum(-1) * (target >= 0)
    return losses.sum()


def _fused(target: Tensor, weight: Tensor, *views: Tensor, **options: Any) -> Tensor:
    if len(views) == 1:
        return linear_cross_entropy(views[0], weight, target, **options).loss.sum()
    return linear_two_view_loss(
        views[0], views[1], weight, target, kl_weight=1, **options
    ).loss.sum()


def _results(loss: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    value = loss(*leaves)
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def agrees_with_plain(
    device: str, dtype: torch.dtype, backend: str, tokens: int, vocab: int
) -> bool:
    """Values and gradients, for one and two views, through both kinds of backward pass."""
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(vocab, (tokens,), generator=generator).to(device)
    target[::5] = -100
    tensors = [
        (torch.randn(rows, 32, generator=generator) / 2).to(device, dtype)
        for rows in (vocab, tokens, tokens)
    ]
    options: dict[str, Any] = {
        "label_smoothing": _SMOOTHING,
        "backend": backend,
        "tile_rows": tokens // 2,
    }
    for inputs in (tensors[:2], tensors):
        exact, naive = (
            _results(partial(_plain, target), inputs, d) for d in (torch.float64, dtype)
        )
        for reduction in ("sum", "none"):
            ours = _results(partial(_fused, target, reduction=reduction, **options), inputs, dtype)
            for got, want, plain in zip(ours, exact, naive, strict=True):
                budget = (plain - want).abs().max() + ALLOWANCE[dtype] * want.abs().max()
                if not (got - want).abs().max() <= budget:
                    return False
    return True

"""Functions that reduce out of our sight, written with those that have a rule or a use.

Each returns None where it does not apply.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _kl_div(x: Tensor, target: Tensor, *, reduction: str, log_target: bool, **legacy: Any) -> Any:
    if any(y is not None for y in legacy.values()):
        if legacy["reduce"] is False:
            return None
        reduction = "sum" if legacy["size_average"] is False else "mean"
    if reduction not in ("sum", "mean", "batchmean") or not x.dim():
        return None
    total = _reduce(F.kl_div(x, target, reduction="none", log_target=log_target), reduction)
    return total / len(x) if reduction == "batchmean" else total


def _distance(power: int, x: Tensor, target: Tensor, *, reduction: str, **others: Any) -> Any:
    is_usual = all(y is None for y in others.values()) and reduction in ("none", "sum", "mean")
    if not is_usual or x.shape != target.shape or torch.is_autocast_enabled(x.device.type):
        return None
    return _reduce((x - target).square() if power == 2 else (x - target).abs(), reduction)


def _soft_cross_entropy(x: Tensor, target: Tensor, *, reduction: str, **others: Any) -> Any:
    if not (target.is_floating_point() and x.dim() == 2 and x.shape == target.shape):
        return None
    smoothing, ignored = others.pop("label_smoothing"), others.pop("ignore_index")
    is_usual = all(y is None for y in others.values()) and reduction in ("none", "sum", "mean")
    if not is_usual or ignored >= 0 or torch.is_autocast_enabled(x.device.type):
        return None
    target = target * (1 - smoothing) + smoothing / x.shape[1] if smoothing else target
    return _reduce(-(x.log_softmax(1) * target).sum(1), reduction)


def _take_along_dim(x: Tensor, indices: Tensor, dim: Any = None, **out: Any) -> Any:
    if out or dim not in (-1, x.dim() - 1) or indices.shape[:-1] != x.shape[:-1]:
        return None
    return x.gather(-1, indices.where(indices >= 0, indices + x.shape[-1]))


def _one_of_each_row(x: Tensor, key: Any) -> Any:
    """`x[torch.arange(n), target]`."""
    if not isinstance(key, tuple) or len(key) != x.dim() or len(key) < 2:
        return None
    key = [torch.tensor(k, device=x.device) if isinstance(k, range) else k for k in key]
    if not all(type(k) is Tensor and k.dtype == torch.long and k.dim() for k in key):
        return None
    *rows, classes = torch.broadcast_tensors(*(k.to(x.device) for k in key))
    # Should the logits be built after all, these rows are too.
    if classes.numel() > x.shape[:-1].numel():
        return None
    return _take_along_dim(x[tuple(rows)], classes[..., None], -1).squeeze(-1)


SPELLINGS: dict[Any, Any] = {
    F.kl_div: _kl_div,
    F.l1_loss: lambda *args, **kwargs: _distance(1, *args, **kwargs),
    F.mse_loss: lambda *args, **kwargs: _distance(2, *args, **kwargs),
    F.cross_entropy: _soft_cross_entropy,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
    Tensor.__getitem__: _one_of_each_row,
}

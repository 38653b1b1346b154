"""Where a tile's logits come from, and where its gradient goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._objective import accumulation_dtype, spans

# Bounds the half-precision product that is added to the fp32 gradient of the weight.
_PARTIAL_PRODUCT_ELEMENTS = 2**24


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if enabled else None
    # Before torch 2.4, as in an old fairseq environment, an empty product tells.
    probe = torch.empty(0, 0, device=device, dtype=torch.float32)
    dtype = (probe @ probe).dtype
    return None if dtype == torch.float32 else dtype


@dataclass(frozen=True)
class Head:
    """One or more views of the same positions, and the linear map that makes their logits.

    With no `weight`, the views are the logits themselves.
    """

    views: tuple[Tensor, ...]
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return (*self.views, self.weight, self.bias)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Any]) -> Head:
        *views, weight, bias = tensors
        return cls(tuple(views), weight, bias)

    @property
    def width(self) -> int:
        """The number of logits per position on this rank."""
        return self.views[0].shape[-1] if self.weight is None else self.weight.shape[0]

    def map_views(self, change: Callable[[Tensor], Tensor]) -> Head:
        return Head(tuple(map(change, self.views)), self.weight, self.bias)

    def flattened(self) -> Head:
        return self.map_views(lambda view: view.reshape(view.shape[:-1].numel(), view.shape[-1]))

    def logit_dtype(self) -> torch.dtype:
        """The dtype that `F.linear` would return here."""
        dtype = self.views[0].dtype
        if self.weight is None or dtype == torch.float64:
            return dtype
        return _autocast_dtype(self.weight.device) or dtype


class Projector:
    """Runs a flattened head forward and backward, one tile at a time.

    `wanted` says which of `head.tensors` need a gradient; no product is spent on the others.
    """

    def __init__(self, head: Head, dtype: torch.dtype, wanted: Sequence[bool] = ()) -> None:
        self._views = head.views
        self._weight = None if head.weight is None else head.weight.to(dtype)
        self._bias = None if head.bias is None else head.bias.to(dtype)
        self._hidden = torch.empty(0)
        self.gradients: list[Tensor | None] = [None] * len(head.tensors)
        for slot, (tensor, want) in enumerate(zip(head.tensors, wanted, strict=False)):
            if tensor is not None and want:
                summed_over_tiles = slot >= len(head.views)
                kept_as = accumulation_dtype(tensor.dtype) if summed_over_tiles else tensor.dtype
                self.gradients[slot] = tensor.new_zeros(tensor.shape, dtype=kept_as)

    def project(self, tile: Tensor, index: Tensor) -> None:
        """Fill `tile`, `[views, rows, V]`, with the logits of the positions in `index`."""
        if self._weight is None:
            for logits, view in zip(tile, self._views, strict=True):
                if view.dtype == tile.dtype:
                    torch.index_select(view, 0, index, out=logits)
                else:
                    logits.copy_(view[index])
            return
        self._hidden = torch.cat([view[index].to(tile.dtype) for view in self._views])
        if self._bias is None:
            torch.mm(self._hidden, self._weight.T, out=tile.flatten(0, 1))
        else:
            torch.addmm(self._bias, self._hidden, self._weight.T, out=tile.flatten(0, 1))

    def backpropagate(self, tile: Tensor, index: Tensor) -> None:
        """Pass on the gradient of the logits that `project` last made."""
        *view_gradients, weight_gradient, bias_gradient = self.gradients
        for logit_gradient, gradient in zip(tile, view_gradients, strict=True):
            if gradient is not None:
                rows = logit_gradient if self._weight is None else logit_gradient @ self._weight
                gradient.index_copy_(0, index, rows.to(gradient.dtype))
        stacked = tile.flatten(0, 1)
        if bias_gradient is not None:
            bias_gradient += stacked.sum(0, dtype=bias_gradient.dtype)
        if weight_gradient is None:
            return
        if weight_gradient.dtype == tile.dtype:
            weight_gradient.addmm_(stacked.T, self._hidden)
        else:
            classes, dim = weight_gradient.shape
            for span in spans(classes, max(1, _PARTIAL_PRODUCT_ELEMENTS // dim)):
                weight_gradient[span] += stacked[:, span].T @ self._hidden

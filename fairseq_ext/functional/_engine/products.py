"""The matrix products: from features to a tile of logits, and from its gradient back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce

import torch
from torch import Tensor

from .objective import accumulation_dtype, spans
from .projection import Projection

# cuBLAS's fast kernels and Triton's vector loads need pointers, row strides and row lengths that
# are multiples of this.
ALIGNMENT_BYTES = 16
# Bounds the temporaries of a half-precision product that torch cannot give in fp32.
_PARTIAL_PRODUCT_ELEMENTS = 2**24


def _elements_per_vector(dtype: torch.dtype) -> int:
    return ALIGNMENT_BYTES * 8 // torch.finfo(dtype).bits


def padded_width(width: int, like: Tensor) -> int:
    columns = width + -width % _elements_per_vector(like.dtype)
    # Rows a multiple of 1 KB apart share a few sets of a CPU's cache, which slows a product that
    # writes them by a fifth. One more cache line spreads them.
    collide = like.is_cpu and columns * like.itemsize % 1024 == 0
    return columns + collide * 64 // like.itemsize


def _aligned(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A parameter may be a slice of a flat buffer, as under FSDP, or a transposed view."""
    if tensor is None:
        return None
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.storage_offset() % _elements_per_vector(dtype) else tensor


@cache
def _has_out_dtype(device: torch.device, dtype: torch.dtype, add: bool) -> bool:
    """Whether torch gives a half-precision product in fp32, or with `add`, adds it to an fp32 sum.

    Both need CUDA. The first came with torch 2.8 and the second later, and bf16 needs Ampere.
    """
    operand = torch.empty(8, 8, dtype=dtype, device=device)
    try:
        _multiply_in_fp32(operand.float(), operand, operand, add=add)
    except torch.cuda.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def _multiply_in_fp32(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    if add:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def fp16_products_reach_fp32(device: torch.device) -> bool:
    """Whether a product of fp16 operands can be had without rounding it to fp16."""
    return device.type == "cpu" or _has_out_dtype(device, torch.float16, False)


def _multiply(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`. `out` may be fp32 where the operands are not."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif _has_out_dtype(a.device, a.dtype, add):
        _multiply_in_fp32(out, a, b, add=add)
    elif _has_out_dtype(a.device, a.dtype, False):
        out += torch.mm(a, b, out_dtype=out.dtype)
    elif a.dtype == torch.float16 and fp16_products_reach_fp32(a.device):
        _multiply(out, a.to(out.dtype), b.to(out.dtype), add=add)
    elif add:
        out += a @ b
    else:
        out.copy_(a @ b)


def _class_spans(weight: Tensor, result_dtype: torch.dtype) -> list[slice]:
    """The last few classes of an odd vocabulary go alone, so that the large product is aligned."""
    (classes, dim), vector = weight.shape, _elements_per_vector(weight.dtype)
    body = step = classes - classes % vector
    if result_dtype != weight.dtype and not _has_out_dtype(weight.device, weight.dtype, True):
        step = _PARTIAL_PRODUCT_ELEMENTS // max(1, dim) // vector * vector
    parts = [*spans(body, max(vector, step)), slice(body, classes)]
    return [part for part in parts if part.stop > part.start]


class Projector:
    """Makes the logits of a flattened projection, one tile at a time."""

    def __init__(self, projection: Projection, dtype: torch.dtype) -> None:
        self.projection = projection
        self.weight, self._bias = (
            _aligned(projection.weight, dtype),
            _aligned(projection.bias, dtype),
        )
        self.features = torch.empty(0)
        """Those of the latest tile, with the views one below the other."""

    def project(self, tile: Tensor, index: Tensor) -> None:
        """Fill `tile`, `[views, rows, V]`, with the logits of the positions in `index`."""
        if self.weight is None:
            self._gather(tile, index)
            return
        features = tile.new_empty((*tile.shape[:2], self.weight.shape[1]))
        self._gather(features, index)
        self.features, logits = features.flatten(0, 1), tile.flatten(0, 1)
        for span in _class_spans(self.weight, tile.dtype):
            if self._bias is None:
                torch.mm(self.features, self.weight[span].T, out=logits[:, span])
            else:
                torch.addmm(
                    self._bias[span], self.features, self.weight[span].T, out=logits[:, span]
                )

    def _gather(self, out: Tensor, index: Tensor) -> None:
        for rows, view in zip(out, self.projection.views, strict=True):
            if view.dtype == rows.dtype and rows.is_contiguous():
                torch.index_select(view, 0, index, out=rows)
            else:
                rows.copy_(view[index])


class Gradients:
    """Passes each tile's gradient on to the tensors of a projector's projection.

    Args:
        wanted: which of `projection.tensors` need a gradient; no product is spent on the others.
        widen_views: keep the views' gradients in at least fp32, to be scaled later.
        widen_parameters: the same for the weight and the bias, which add up over tiles.
    """

    def __init__(
        self,
        projector: Projector,
        wanted: Sequence[bool],
        *,
        widen_views: bool,
        widen_parameters: bool,
    ) -> None:
        self._projector, self._wanted = projector, wanted
        self._widen = [*[widen_views] * len(projector.projection.views), *[widen_parameters] * 2]
        self.tensors: list[Tensor | None] = []

    def _allocate(self) -> None:
        projection = self._projector.projection
        for slot, tensor in enumerate(projection.tensors):
            if tensor is None or not self._wanted[slot]:
                self.tensors.append(None)
                continue
            dtype = accumulation_dtype(tensor.dtype) if self._widen[slot] else tensor.dtype
            # The first product overwrites the weight's; the others have rows that no tile visits.
            make = tensor.new_empty if slot == len(projection.views) else tensor.new_zeros
            self.tensors.append(make(tensor.shape, dtype=dtype))

    def add(self, tile: Tensor, index: Tensor) -> None:
        """`tile` holds the gradient of the logits that the projector last made."""
        first = not self.tensors
        if first:
            # Not sooner: the objective's temporaries are gone by now.
            self._allocate()
        *view_gradients, weight_gradient, bias_gradient = self.tensors
        stacked, weight = tile.flatten(0, 1), self._projector.weight
        wanted = {view: x for view, x in enumerate(view_gradients) if x is not None}
        if wanted:
            # Both views in one product, which reads the weight once.
            own = stacked if len(wanted) == len(tile) else tile[min(wanted)]
            rows = self._through_weight(
                own, reduce(torch.promote_types, (x.dtype for x in wanted.values()))
            )
            parts = rows.unflatten(0, (len(wanted), len(index)))
            for gradient, part in zip(wanted.values(), parts, strict=True):
                gradient.index_copy_(0, index, part.to(gradient.dtype))
        if bias_gradient is not None:
            bias_gradient += stacked.sum(0, dtype=bias_gradient.dtype)
        if weight is not None and weight_gradient is not None:
            features = self._projector.features
            for span in _class_spans(weight, weight_gradient.dtype):
                _multiply(weight_gradient[span], stacked[:, span].T, features, add=not first)

    def _through_weight(self, logit_gradient: Tensor, dtype: torch.dtype) -> Tensor:
        weight = self._projector.weight
        if weight is None:
            return logit_gradient.to(dtype)
        rows = weight.new_empty((len(logit_gradient), weight.shape[1]), dtype=dtype)
        # The few odd classes first, so that the bulk of the sum is rounded only once.
        for done, span in enumerate(reversed(_class_spans(weight, dtype))):
            _multiply(rows, logit_gradient[:, span], weight[span], add=done > 0)
        return rows

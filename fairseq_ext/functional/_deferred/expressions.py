"""The general rule: an operation that works on each row alone gives an expression.

Each function takes the operator and then a rule's arguments. With None, the logits are built.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .program import Formula, Part
from .recipe import Grid, Recipe, Source, layout
from .rules import Operand, Result, aten

# A loop may add to an expression without end, and each reduction evaluates all of it.
_MOST_OPERATIONS = 200


def _part(x: Any, shape: Sequence[int]) -> Any:
    """Broadcast to rows of this shape."""
    if isinstance(x, Operand):
        grid, like = x.grid, x.like
        if grid.shape != tuple(shape):
            steps = (0,) * (len(shape) - len(grid.shape)) + grid.steps
            grid = grid._replace(axis=len(shape), shape=tuple(shape), steps=steps)
        return grid.part(like.dtype, x.tracked, x.device)
    if not isinstance(x, Tensor):
        return x
    matrix = x.reshape(-1, x.shape[-1]) if x.dim() else x
    if not x.dim() or len(matrix) == 1:
        return Part(matrix, None, x.dtype)
    if x.shape[:-1] == shape:
        return Part(matrix, range(len(matrix)), x.dtype)
    rows = torch.arange(len(matrix), device=x.device).view(x.shape[:-1])
    return Part(matrix, rows.expand(shape).flatten(), x.dtype)


def _result(function: Any, args: Sequence[Any], like: Tensor, **options: Any) -> Result | None:
    """`function` of a block of each argument, in memory that is laid out as `like` is."""
    operands, (*shape, width) = [x for x in args if isinstance(x, Operand)], like.shape
    device, tensors = operands[0].device, [x for x in args if isinstance(x, Tensor)]
    fits = all(x.classes_last for x in operands) and like.numel() and width > 1
    is_here = all(x.device == device or (x.is_cpu and not x.dim()) for x in tensors)
    if not (fits and is_here) or like.is_complex() or any(x.device != device for x in operands):
        return None
    if getattr(function, "_schema", None) and function._schema.is_mutable:
        function = _on_a_copy(function)
    formula = Formula(function, *(_part(x, torch.Size(shape)) for x in args), **options)
    recipe = Recipe(Source(like.numel() // width, formula=formula), width)
    grid = Grid.of(recipe, like.shape, like.stride(), 0)
    if formula.size > _MOST_OPERATIONS or grid is None or grid.axis != len(shape):
        return None
    if formula.exact:
        recipe.source.note_comparison()
    if like.is_contiguous():
        return Result(recipe, like)
    rows = torch.empty(grid.size, dtype=torch.long, device=device)
    rows.as_strided(grid.shape, grid.steps).copy_(
        torch.arange(grid.size, device=device).view(shape)
    )
    return Result(Recipe(recipe.source, width, rows), like)


@cache
def _on_a_copy(func: Any) -> Callable[..., Tensor]:
    def call(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return func(x.clone(), *args, **kwargs)

    call.__name__ = func.__name__
    return call


def _small(x: Tensor) -> Tensor:
    """On the CPU, with at most two of each axis and the strides in the same order."""
    order = sorted(range(x.dim()), key=lambda n: (x.stride(n), -n))
    strides = [2 ** order.index(n) if x.stride(n) else 0 for n in range(x.dim())]
    ones = torch.ones(2 ** x.dim(), dtype=x.dtype, device="cpu")
    return ones.as_strided([min(n, 2) for n in x.shape], strides)


def _pointwise(func: Any, *args: Any, **kwargs: Any) -> Result | None:
    given = [x.like if isinstance(x, Operand) else x for x in args]
    tensors = [x for x in given if isinstance(x, Tensor)]
    device = next(x.device for x in args if isinstance(x, Operand))
    if kwargs.pop("device", None) not in (None, device) or kwargs.pop("pin_memory", False):
        return None
    # torch tells the dtype, the layout and any error sooner so than on the meta device.
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
        with torch._C._DisableTorchDispatch():
            small = func(*(_small(x) if isinstance(x, Tensor) else x for x in given), **kwargs)
            order = sorted(range(small.dim()), key=small.stride, reverse=True)
            order = sorted(order) if small.is_contiguous() else order
            like = torch.empty_permuted(shape, order, dtype=small.dtype, device="meta")
    except (ValueError, RuntimeError):
        return None
    if func._schema.is_mutable and shape != (like := given[0]).shape:
        return None
    kwargs.pop("memory_format", None)
    # The other side may be one of the row's own values, as the least of its top k is.
    exact = like.dtype == torch.bool and sum(x.is_floating_point() for x in tensors) > 1
    return _result(func, args, like, pointwise=True, exact=exact, **kwargs)


def _is_classes(x: Any, dim: int) -> bool:
    return isinstance(x, Operand) and dim in (-1, x.like.dim() - 1)


def _softmax(function: Any, _: Any, x: Operand, dim: int, half_to_float: bool) -> Result | None:
    like = layout(x.like.shape, torch.float32 if half_to_float else x.like.dtype)
    fits = _is_classes(x, dim) and like.is_floating_point()
    return _result(function, [x, -1], like, dtype=like.dtype) if fits else None


def _columns(x: Tensor, index: Tensor) -> Tensor:
    return x[:, index[0]]


def _index_select(_: Any, x: Any, dim: int, index: Any) -> Result | None:
    if not (_is_classes(x, dim) and isinstance(index, Tensor) and index.dim() == 1):
        return None
    if index.dtype == torch.bool and len(index) == x.like.shape[-1]:
        index = index.nonzero()[:, 0]
    like = layout((*x.like.shape[:-1], len(index)), x.like.dtype)
    return _result(_columns, [x, index.to(x.device)], like) if index.dtype == torch.long else None


def _index(func: Any, x: Any, indices: Sequence[Any]) -> Result | None:
    takes_all_rows = all(index is None for index in indices[:-1])
    return _index_select(func, x, len(indices) - 1, indices[-1]) if takes_all_rows else None


def _scatter(func: Any, x: Any, dim: int, index: Any, values: Any) -> Result | None:
    if not (_is_classes(x, dim) and isinstance(index, Tensor)) or isinstance(values, Operand):
        return None
    shape = x.like.shape
    if index.shape[:-1] != shape[:-1] or getattr(values, "shape", index.shape) != index.shape:
        return None
    like = x.like if func._schema.is_mutable else layout(shape, x.like.dtype)
    return _result(func, [x, -1, index, values], like) if index.dim() and index.numel() else None


_ALONG_CLASSES: dict[Any, Any] = {
    aten._softmax.default: partial(_softmax, torch.softmax),
    aten._log_softmax.default: partial(_softmax, torch.log_softmax),
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    **dict.fromkeys((aten.scatter.src, aten.scatter.value, aten.scatter_add.default), _scatter),
    **dict.fromkeys((aten.scatter_.src, aten.scatter_.value, aten.scatter_add_.default), _scatter),
}


def _takes(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


@cache
def general_rule(func: Any) -> Callable[..., Result | None] | None:
    if func in _ALONG_CLASSES:
        return partial(_ALONG_CLASSES[func], func)
    # torch tags some operators in only one of their forms.
    packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), func.overloadpacket)
    forms = [getattr(packet, name) for name in packet.overloads()]
    tags = {tag for form in forms if _takes(form) == _takes(func) for tag in form.tags}
    is_pointwise = torch.Tag.pointwise in tags or func is aten._to_copy.default
    schema, is_random = func._schema, torch.Tag.nondeterministic_seeded in tags
    gives_one = [str(x.type) for x in schema.returns] == ["Tensor"]
    is_usual = gives_one and not any(x.is_out for x in schema.arguments)
    return partial(_pointwise, func) if is_pointwise and is_usual and not is_random else None

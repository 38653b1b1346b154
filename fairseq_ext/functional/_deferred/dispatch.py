"""Below autograd: an operation is a view, is put on the tape, or has the logits built.

Autograd records every one as it would for plain logits, so whatever is not answered otherwise has
PyTorch's own gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .recipe import Rows, layout
from .rules import RULES, Operand
from .tape import Place, Slot, Tape

aten = torch.ops.aten


class Unbuilt(Tensor):
    """Has a shape, strides and a place in the graph, and no memory of its own."""

    _slot: Slot
    _tape: Tape

    @classmethod
    def of(cls, slot: Slot, tape: Tape, like: Tensor, device: torch.device) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        tensor: Any = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        tensor._slot, tensor._tape = slot, tape
        # Compiled code that reaches for the memory gets an error, and no null pointer.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunction():
            return _dispatch(func, args, kwargs or {})


def place_of(x: Unbuilt) -> Place:
    return Place(x._slot, tuple(x.shape), x.stride(), x.storage_offset())


def rows_of(x: Unbuilt) -> Rows | None:
    """None once the logits are built, or for a view that cuts across rows."""
    recipe = x._slot.recipe
    return Rows.of(recipe, *place_of(x)[1:]) if recipe and x._tape.whole.steps else None


def value_of(x: Unbuilt, cause: str) -> Tensor:
    tape = x._tape.whole
    tape.build(tape.operation or cause)
    return place_of(x).read()


def _on_meta(x: Unbuilt) -> Tensor:
    return place_of(x).view_of(layout([x._slot.size], x.dtype))


def _is_view(func: Any) -> bool:
    return func is aten._unsafe_view.default or (func.is_view and func is not aten.view.dtype)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else None
    # With no autograd above it, an operation that consists of others arrives whole.
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        return func.decompose(*args, **kwargs)
    if isinstance(x, Unbuilt) and _is_view(func):
        views = func(_on_meta(x), *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda view: x.of(x._slot, x._tape, view, x.device), views)
    name = func.overloadpacket.__name__
    if func._schema.is_mutable:
        for written in (x, *kwargs.values()):
            if isinstance(written, Unbuilt):
                written._tape.whole.written = True
    if torch.Tag.inplace_view in func.tags and name not in ("resize_", "resize_as_", "set_"):
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs)
    if isinstance(x, Unbuilt) and (name.startswith("new_") or name.endswith("_like")):
        shape = (x.shape, x.stride()) if name.endswith("_like") else ((), ())
        blank = torch.empty_strided(*shape, dtype=x.dtype, device=x.device)
        return func(blank, *args[1:], **kwargs)
    if func in RULES and (result := _record(func, args, kwargs)) is not None:
        return result
    plain = tree_map_only(Unbuilt, lambda x: value_of(x, name), (args, kwargs))
    # An operation in place returns the tensor that it was given.
    given = dict(zip(map(id, tree_leaves(plain)), tree_leaves((args, kwargs)), strict=True))
    return tree_map_only(Tensor, lambda y: given.get(id(y), y), func(*plain[0], **plain[1]))


def _record(func: Any, args: Any, kwargs: dict[str, Any]) -> Unbuilt | None:
    deferred = [x for x in tree_leaves(args) if isinstance(x, Unbuilt)]
    rows = {id(x): rows_of(x) for x in deferred}
    if not all(x._tape.whole.recording and rows[id(x)] for x in deferred):
        return None

    def operand(x: Any) -> Operand:
        tracked = torch.is_grad_enabled() and x.requires_grad
        return Operand(rows[id(x)], _on_meta(x), x.device, tracked)  # type: ignore[arg-type]

    first, in_place = deferred[0], func._schema.is_mutable
    covers_slot = first.numel() == first._slot.size and 0 not in first.stride()
    if in_place and not (first is args[0] and covers_slot):
        return None
    if (result := RULES[func](*tree_map_only(Unbuilt, operand, args), **kwargs)) is None:
        return None
    tape = first._tape.whole
    for other in deferred:
        tape.join(other._tape.whole)
    if in_place:
        first._slot.recipe, out = result.recipe, first
    else:
        out = first.of(Slot(result.like.numel(), result.recipe), tape, result.like, first.device)
    tape.steps.append(_step(func, args, kwargs, None if in_place else place_of(out)))
    return out


def _step(func: Any, args: Any, kwargs: dict[str, Any], out: Place | None) -> Callable[[], None]:
    def keep(x: Any) -> Any:
        if isinstance(x, Unbuilt):
            return place_of(x).read
        if not isinstance(x, Tensor):
            return lambda: x
        # The caller may change an index or a mask before the logits are built.
        compact = x.detach()[tuple(slice(None if step else 1) for step in x.stride())]
        copy = compact.clone().expand(x.shape)
        return lambda: copy

    kept = tree_map(keep, args)

    def step() -> None:
        result = func(*tree_map(lambda read: read(), kept), **kwargs)
        if out is not None:
            out.fill(result)

    return step

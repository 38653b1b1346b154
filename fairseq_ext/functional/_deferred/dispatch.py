"""Below autograd: a listed operation is a view or is put on the tape. Any other builds the logits.

Autograd records every one as it would for plain logits, so whatever is not answered otherwise has
PyTorch's own gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

from .operators import tensors_in
from .recipe import Grid, layout
from .rules import RULES, Operand
from .tape import Memory, Place, Slot

aten = torch.ops.aten

# These change the shape, the strides and the offset, and nothing else.
_VIEWS = {"view", "_unsafe_view", "_reshape_alias", "alias", "detach", "expand", "as_strided"}
_VIEWS |= {"t", "transpose", "permute", "squeeze", "unsqueeze"}
_VIEWS |= {"slice", "select", "split", "split_with_sizes", "unbind"}
_VIEWS_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_"}
_FACTORIES = {f"{x}_like" for x in ("empty", "zeros", "ones", "full", "rand", "randn")}
_FACTORIES |= {f"new_{x}" for x in ("empty", "empty_strided", "zeros", "ones", "full")}
_UNSEEN = DispatchKeySet(DispatchKey.ADInplaceOrView).add(DispatchKey.AutogradFunctionality)


class Unbuilt(Tensor):
    """Has a shape, strides and a place in the graph, and no storage until it needs one."""

    _memory: Memory
    _has_storage = False

    @classmethod
    def of(cls, memory: Memory, like: Tensor, device: torch.device) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        tensor: Any = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        tensor._memory = memory
        # Compiled code that reaches for the memory gets an error, and no null pointer.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunction():
            return _dispatch(func, args, kwargs or {})


def place_of(x: Unbuilt) -> Place:
    return Place(x._memory.slot, tuple(x.shape), x.stride(), x.storage_offset())


def grid_of(x: Unbuilt) -> Grid | None:
    """None once the logits are built, or for a view that cuts across rows."""
    recipe = x._memory.slot.recipe
    return Grid.of(recipe, *place_of(x)[1:]) if recipe else None


def build(x: Unbuilt, cause: str) -> None:
    """Give it its values, in a storage of its own. From then on it is a tensor like any other."""
    if x._has_storage:
        return
    x._memory.tape.build(cause)
    unseen = torch._C._ExcludeDispatchKeyGuard(_UNSEEN)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), unseen:
        slot, shape, strides, offset = place_of(x)
        assert slot.value is not None
        x.set_(slot.value.untyped_storage(), offset, shape, strides)
    x._has_storage = True


def _on_meta(x: Unbuilt) -> Tensor:
    return place_of(x).view_of(layout([x._memory.slot.size], x.dtype))


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    views = func(_on_meta(x), *args[1:], **kwargs)
    # A view is an inference tensor if its base is one, whatever the mode.
    is_other = x.is_inference() != torch.is_inference_mode_enabled()
    with torch.inference_mode(x.is_inference()) if is_other else nullcontext():
        if isinstance(views, Tensor):
            return x.of(x._memory, views, x.device)
        return [x.of(x._memory, view, x.device) for view in views]


def _on_itself(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch._C._DisableTorchDispatch():
        return func(*args, **kwargs)


def _factory(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    shape = (x.shape, x.stride()) if func.overloadpacket.__name__.endswith("_like") else ((), ())
    return func(torch.empty_strided(*shape, dtype=x.dtype, device=x.device), *args[1:], **kwargs)


@cache
def _way_of(func: Any) -> Callable[..., Any] | None:
    """How an operation on logits that are not built does without their values, if it can."""
    name = func.overloadpacket.__name__ if func.namespace == "aten" else ""
    # With no autograd above it, an operation that consists of others arrives whole.
    if name and func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if name in _VIEWS and func is not aten.view.dtype:
        return _view
    if name in _VIEWS_IN_PLACE:
        return _on_itself
    if name in _FACTORIES and not func._schema.is_mutable:
        return _factory
    return _record if func in RULES else None


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    deferred = [x for x in tensors_in((*args, *kwargs.values())) if isinstance(x, Unbuilt)]
    way = _way_of(func)
    is_unbuilt = all(x._memory.tape.steps and not x._has_storage for x in deferred)
    if way and is_unbuilt and (result := way(func, args, kwargs)) is not None:
        return result
    for x in deferred:
        build(x, func.overloadpacket.__name__)
    if torch.Tag.inplace_view in func.tags:
        return _on_itself(func, args, kwargs)
    return on_plain(func, args, kwargs, lambda x: _on_itself(aten.alias, [x], {}))


def on_plain(func: Any, args: Any, kwargs: dict[str, Any], plain: Callable[[Any], Tensor]) -> Any:
    """Call `func` with `plain(x)` for each of ours."""
    given = tree_map_only(Unbuilt, plain, (args, kwargs))
    # A function in place returns the tensor that it was given.
    ours = dict(zip(map(id, tree_leaves(given)), tree_leaves((args, kwargs)), strict=True))
    result = func(*given[0], **given[1])
    if isinstance(result, tuple):
        return tree_map_only(Tensor, lambda y: ours.get(id(y), y), result)
    return ours.get(id(result), result) if isinstance(result, Tensor) else result


def _map(function: Callable[[Any], Any], args: Any) -> list[Any]:
    return [_map(function, x) if isinstance(x, list | tuple) else function(x) for x in args]


def _record(func: Any, args: Any, kwargs: dict[str, Any]) -> Unbuilt | None:
    tensors = tensors_in(args)
    deferred = [x for x in tensors if isinstance(x, Unbuilt)]
    grids = {id(x): grid_of(x) for x in deferred}
    if not all(x._memory.tape.recording and grids[id(x)] for x in deferred):
        return None
    if not all(map(is_plain, (x for x in tensors if id(x) not in grids))):
        return None

    def operand(x: Any) -> Any:
        if not isinstance(x, Unbuilt):
            return x
        tracked = torch.is_grad_enabled() and x.requires_grad
        return Operand(grids[id(x)], _on_meta(x), x.device, tracked)  # type: ignore[arg-type]

    first, in_place = deferred[0], func._schema.is_mutable
    slot, tape = first._memory.slot, first._memory.tape
    covers_slot = first.numel() == slot.size and 0 not in first.stride()
    if in_place and not (first is args[0] and covers_slot):
        return None
    if (result := RULES[func](*_map(operand, args), **kwargs)) is None:
        return None
    for other in deferred:
        tape.join(other._memory.tape)
    if in_place:
        slot.recipe, out = result.recipe, first
    else:
        slot = Slot(result.like.numel(), result.like.dtype, result.recipe)
        out = first.of(Memory(slot, tape), result.like, first.device)
    tape.steps.append(_step(func, args, kwargs, None if in_place else place_of(out)))
    return out


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested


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

    kept = _map(keep, args)

    def step() -> None:
        result = func(*_map(lambda read: read(), kept), **kwargs)
        if out is not None:
            out.fill(result)

    return step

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

from .expressions import general_rule
from .operators import tensors_in
from .recipe import Grid, layout
from .rules import OF_ROWS, RULES, Operand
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
    if (recipe := x._memory.recipe) is None:
        return None
    place = place_of(x)[1:]
    return Grid.of(recipe, *place) or Grid.of_some_classes(recipe, x.dtype, *place)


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
    return _record if func in RULES or (name and general_rule(func)) else None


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
    memory, tape = first._memory, first._memory.tape
    if in_place and not (first is args[0] and _is_seen_whole(first)):
        return None
    result, kept = None, None
    is_linear = all(grid and grid.recipe.source.is_linear for grid in grids.values())
    if func in RULES and (is_linear or func in OF_ROWS):
        result = RULES[func](*_map(operand, args), **kwargs)
    if result is None and (rule := general_rule(func)):
        # Its own graph may hold this memory, which would then hold that graph.
        if in_place and any(x.requires_grad for x in tensors if id(x) not in grids):
            return None
        with torch.overrides.enable_reentrant_dispatch():
            kept = _map(_copy_of, args)
            result = rule(*_map(operand, kept), **kwargs)
    if result is None:
        return None
    for other in deferred:
        tape.join(other._memory.tape)
    if in_place:
        memory.recipe, out = result.recipe, first
    else:
        slot = Slot(result.like.numel(), result.like.dtype)
        out = first.of(Memory(slot, tape, result.recipe), result.like, first.device)
    place = None if in_place else place_of(out)
    tape.steps.append(_step(func, kept or _map(_copy_of, args), kwargs, place))
    return out


def _is_seen_whole(x: Unbuilt) -> bool:
    """Of a write. Autograd does not see one to a detached view, though the values do."""
    recipe = x._memory.recipe
    covers_slot = x.numel() == x._memory.slot.size and 0 not in x.stride()
    is_seen = (torch.is_grad_enabled() and x.requires_grad) or not x.is_floating_point()
    return covers_slot and recipe is not None and (is_seen or not recipe.source.requires_grad)


def is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested


def _copy_of(x: Any) -> Any:
    """The caller may change an index, a mask or an operand before it is used."""
    if isinstance(x, Unbuilt) or not isinstance(x, Tensor):
        return x
    if x.requires_grad and torch.is_grad_enabled():
        return x.clone()
    compact = x.detach()[tuple(slice(None if step else 1) for step in x.stride())]
    return compact.clone().expand(x.shape)


def _step(func: Any, args: Any, kwargs: dict[str, Any], out: Place | None) -> Callable[[], None]:
    def keep(x: Any) -> Any:
        if isinstance(x, Unbuilt):
            return place_of(x).read
        value = x.detach() if isinstance(x, Tensor) else x
        return lambda: value

    kept = _map(keep, args)

    def step() -> None:
        result = func(*_map(lambda read: read(), kept), **kwargs)
        if out is not None:
            out.fill(result)

    return step

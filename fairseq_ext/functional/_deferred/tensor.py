"""Above autograd: a known use goes round the logits, straight to the features and the weight."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._engine import Projection, not_compiled, without_autocast
from .dispatch import Unbuilt, place_of, rows_of, value_of
from .recipe import Rows, layout
from .rules import narrowed, saves_by_narrowing
from .tape import Slot
from .uses import USES, Logits
from .weights import check_unchanged

_T: Any = Tensor
_METADATA = {_T.size, _T.dim, _T.numel, _T.stride, _T.is_floating_point, _T.__len__}
_METADATA |= {x.__get__ for x in (_T.shape, _T.ndim, _T.dtype, _T.device, _T.requires_grad)}
# These want the logits' own gradient, which a known use would never make.
_WATCH = {_T.register_hook, _T.retain_grad, _T.grad_fn.__get__, torch.autograd.grad}
_WATCH |= {_T.backward, torch.autograd.backward}
# These reach for the memory without the dispatcher.
_NEED_MEMORY = {_T.numpy, _T.tolist, _T.data_ptr, _T.storage, _T.untyped_storage}
_NEED_MEMORY |= {_T.__array__, _T.__repr__, _T.__format__, _T.__dlpack__}
_NEED_MEMORY |= {_T.__reduce_ex__, _T.__deepcopy__}


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Unbuilt, cause: str) -> Tensor:
        ctx.set_materialize_grads(False)
        x._tape.whole.written = True
        return value_of(x, cause).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Detour(torch.autograd.Function):
    """A known use's gradient goes round the logits, unless a hook or a second derivative wants
    theirs, or they have been built after all, and so need no second projection.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Unbuilt, again: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.again, ctx.tape = again, x._tape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        twice, tape = torch.is_grad_enabled(), ctx.tape.whole
        if gradient is None or not (twice or tape.watched or not (tape.steps or tape.written)):
            return gradient, None, None
        with torch.enable_grad():
            # An alias, or the logits' hooks would run here too.
            (x,) = ctx.saved_tensors
            x = x.view_as(x)
            result = ctx.again(x)
        return None, torch.autograd.grad(result, x, gradient, create_graph=twice)[0], None


class DeferredLogits(Unbuilt):
    """`_node` is the `grad_fn` under which its gradient is known to be the recipe's."""

    _node: Any = NotImplemented

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METADATA:
                return func(*args, **(kwargs or {}))
            return _call(func, args, kwargs or {})

    def as_subclass(self, cls: Any) -> Any:
        return built(self, "as_subclass").as_subclass(cls)


def is_deferred(x: Any) -> TypeGuard[DeferredLogits]:
    return isinstance(x, DeferredLogits)


def built(x: Any, cause: str) -> Any:
    """A plain tensor in the place of a deferred one."""
    return _Plain.apply(x, cause) if is_deferred(x) else x


def has_saved_tensor_hooks() -> bool:
    """As under a checkpoint, whose second run must save what the first did."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _node_of(x: DeferredLogits) -> Any:
    try:
        return x.grad_fn
    except RuntimeError:  # a view that autograd has lost track of, and will complain of itself
        return object()


def _follows_recipe(x: DeferredLogits) -> bool:
    is_leaf = x.requires_grad and x._node is None and torch.is_grad_enabled()
    return _node_of(x) is x._node and not is_leaf


def _name(func: Any) -> str:
    is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
    return getattr(func.__self__ if is_property else func, "__name__", str(func))


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    deferred, name = [x for x in tree_leaves((args, kwargs)) if is_deferred(x)], _name(func)
    if func in _WATCH:
        for x in deferred:
            _watch(x, name)
        return func(*args, **kwargs)
    if func in _NEED_MEMORY:
        return func(built(args[0], name), *args[1:], **kwargs)
    if func == _T.data.__set__ and is_deferred(x := args[0]):
        x._slot = Slot(x._slot.size, None, built(x, name).new_empty(x._slot.size))
        place_of(x).read().copy_(args[1].detach())
        return None
    known = all(map(_follows_recipe, deferred)) and not has_saved_tensor_hooks()
    if known and func in USES and (result := _answer(func, args, kwargs, deferred)) is not None:
        return result
    tapes = [x._tape.whole for x in deferred]
    for tape in tapes:
        tape.recording = known
        tape.operation = name if known else f"{name}, after a hook or under a checkpoint,"
    try:
        result = _set_classes(func, args, kwargs) or [func(*args, **kwargs)]
    finally:
        for tape in tapes:
            tape.recording, tape.operation = False, ""
    written = args[:1] if func is _T.__setitem__ else ()
    for x in filter(is_deferred, tree_leaves((result, written)) if known else ()):
        x._node = _node_of(x)
        if x._slot.recipe:
            _ = x._slot.recipe.source.linear  # now, before anything that it is made of changes
    return result[0]


def _watch(x: DeferredLogits, name: str) -> None:
    tape = x._tape.whole
    if tape.handed_over and x.requires_grad:
        raise RuntimeError(
            f"{name} cannot see these logits' gradient, since their head was fused; call it in the "
            "model, or in the function that is given as read"
        )
    tape.build(name)
    tape.watched = True


def _set_classes(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """`x[..., classes] = number` and `index_fill`, as a `masked_fill`, which has a rule."""
    if kwargs or not args or not is_deferred(x := args[0]) or not (rows := rows_of(x)):
        return None
    if func in (_T.index_fill, _T.index_fill_) and args[1] % x.dim() == rows.axis:
        classes, value = args[2:]
    elif func is _T.__setitem__ and isinstance(key := args[1], tuple) and key:
        *leading, classes = key
        spans_rows = any(k is ... for k in leading) or len(leading) == x.dim() - 1
        is_all = (k is ... or (isinstance(k, slice) and k == slice(None)) for k in leading)
        one_axis = type(classes) in (int, slice, list) or getattr(classes, "ndim", 0) == 1
        if not (spans_rows and all(is_all) and one_axis and rows.axis == x.dim() - 1):
            return None
        value = args[2]
    else:
        return None
    if not isinstance(value, int | float):
        return None
    mask = torch.zeros(rows.recipe.width, dtype=torch.bool, device=x.device)
    mask[classes] = True
    mask = mask.view(-1, *[1] * (x.dim() - 1 - rows.axis))
    result = (_T.masked_fill if func is _T.index_fill else _T.masked_fill_)(x, mask, value)
    return [None if func is _T.__setitem__ else result]


_signature = cache(inspect.signature)


def _own_rows(x: DeferredLogits, rows: Rows) -> Rows:
    """A slice that is used before the whole is normalised on its own."""
    if not saves_by_narrowing(rows.recipe, rows.size):
        return rows
    recipe = narrowed(rows.recipe, rows.in_source(x.device).flatten())
    return Rows(recipe, rows.axis, rows.shape, layout(rows.shape).stride(), 0)


def _answer(func: Any, args: Any, kwargs: dict[str, Any], deferred: list[Any]) -> Any:
    if not args or len(deferred) > 1 or not is_deferred(x := args[0]) or not (rows := rows_of(x)):
        return None
    args = args[1:]
    try:
        _signature(USES[func]).bind(x, *args, **kwargs)
    except TypeError:
        return None
    check_unchanged(rows.recipe.source.linear.weight)
    tracked, autocast = torch.is_grad_enabled() and x.requires_grad, _autocast_of(x.device)

    def widens(reduction: Any) -> torch.dtype:
        if autocast is None:
            return x.dtype
        with torch.autocast(x.device.type, autocast):
            return reduction(torch.zeros(1, dtype=x.dtype, device=x.device)).dtype

    rows, device, tape = _own_rows(x, rows), x.device, x._tape.whole
    result = None
    # What the engine refuses, as a label that is the blank, is for torch to judge.
    with torch.set_grad_enabled(tracked), without_autocast(device), suppress(ValueError):
        result = USES[func](Logits(rows, x.dtype, widens), *args, **kwargs)
    tape.answered |= result is not None
    if rows.recipe.source.is_measured:
        tape.on_build.append(rows.recipe.source.normalizer.release)
    as_now = partial(torch.autocast, device.type, autocast) if autocast else nullcontext

    def again(logits: Tensor) -> Tensor:
        with without_autocast(device), as_now():
            return tree_leaves(func(logits, *args, **kwargs))[0]

    def own(value: Tensor) -> Tensor:
        # Never a view of what is kept here, since the caller may write to it.
        return _Detour.apply(value, x, again) if value.requires_grad else value.clone()

    return tree_map_only(Tensor, own, result)


def _autocast_of(device: torch.device) -> torch.dtype | None:
    dtype = Projection((torch.empty(0),), torch.empty(0, device=device)).logit_dtype()
    return None if dtype == torch.float32 else dtype


def projection_behind(x: Any, unchanged: bool, normalized: bool) -> Projection | None:
    """What makes `x`, for a loss that goes round it. None if `x` has to be used as it is.

    Args:
        unchanged: demand that no factor, bias or mask has followed the projection.
        normalized: whether a log-softmax must have followed it, or must not.
    """
    with torch._C.DisableTorchFunctionSubclass():
        rows = rows_of(x) if is_deferred(x) and _follows_recipe(x) else None
        if rows is None or rows.axis != x.dim() - 1 or rows.recipe.normalized != normalized:
            return None
        if unchanged and not rows.recipe.source.origin:
            return None
        if _autocast_of(x.device) not in (None, rows.recipe.source.linear.weight.dtype):
            x._tape.whole.build("a change of autocast")
            return None
        x._tape.whole.handed_over = True
        linear = Logits(rows, x.dtype, lambda _: x.dtype).linear()
        features, weight, bias = linear if x.requires_grad else linear.detach()
    return Projection((features,), weight, bias)

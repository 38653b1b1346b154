"""Above autograd: torch's operators may put their work off, and a known use goes round the logits.

Any other function gets plain logits, and may do with them what it likes.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._engine import Projection, autocast_dtype, not_compiled, without_autocast
from .detour import linked
from .dispatch import Unbuilt, build, grid_of, on_plain
from .operators import is_operator, name_of, tensors_in
from .recipe import Grid, layout
from .rules import narrowed, same_map, saves_by_narrowing
from .spellings import SPELLINGS
from .uses import LINEAR, USES, Logits
from .weights import check_unchanged

_T: Any = Tensor
_METADATA = {_T.size, _T.dim, _T.numel, _T.stride, _T.is_floating_point, _T.is_contiguous}
_METADATA |= {x.__get__ for x in (_T.shape, _T.ndim, _T.dtype, _T.device, _T.requires_grad)}
# torch sets this while it holds the lock on a view's `grad_fn`.
_METADATA |= {_T.__len__, _T._backward_hooks.__set__}
# These want the logits' own gradient, which a known use would never make.
_WATCH = {_T.register_hook, _T.retain_grad, _T.grad_fn.__get__, torch.autograd.grad}
_WATCH |= {_T.backward, torch.autograd.backward}
_ALIASES = {"input": "input", "axis": "dim", "keepdims": "keepdim"}


class DeferredLogits(Unbuilt):
    """`_node` is the `grad_fn` under which its gradient is known to be the recipe's."""

    _node: Any = NotImplemented

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and not all(issubclass(cls, other) for other in types):
            return NotImplemented
        return _call(func, args, kwargs or {})

    def as_subclass(self, cls: Any) -> Any:
        return built(self, "as_subclass").as_subclass(cls)


def is_deferred(x: Any) -> TypeGuard[DeferredLogits]:
    return isinstance(x, DeferredLogits)


def _is_unbuilt(x: Any) -> bool:
    return isinstance(x, DeferredLogits) and x._memory.recipe is not None


def built(x: Any, cause: str) -> Any:
    """A plain view in the place of a deferred tensor."""
    if not is_deferred(x):
        return x
    build(x, cause)
    with torch._C.DisableTorchFunction():
        return torch.ops.aten.alias(x)


def is_ordinary_state() -> bool:
    """Whether autograd works as usual. A checkpoint's second run must save what the first did."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    if is_dual or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def _node_of(x: DeferredLogits) -> Any:
    if torch.is_inference_mode_enabled():
        # torch renews a stale view's node when it is asked for, and there would renew it to None.
        with torch.inference_mode(False):
            return _node_of(x)
    try:
        return x.grad_fn
    except RuntimeError:  # a view that autograd has lost track of, and will complain of itself
        return object()


def _follows_recipe(x: DeferredLogits) -> bool:
    if x._has_storage or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    if not x.requires_grad:
        return True
    is_leaf = x._node is None and torch.is_grad_enabled()
    return _node_of(x) is x._node and not is_leaf


@not_compiled
def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not kwargs.keys().isdisjoint(_ALIASES) and (func in USES or func in SPELLINGS):
        kwargs = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
        args = (kwargs.pop("input"), *args) if "input" in kwargs else args
    is_spelled = func in SPELLINGS and any(map(_is_unbuilt, args))
    if is_spelled and (result := SPELLINGS[func](*args, **kwargs)) is not None:
        return result
    with torch._C.DisableTorchFunctionSubclass():
        if func in _METADATA:
            return func(*args, **kwargs)
        deferred = list(filter(is_deferred, tensors_in((*args, *kwargs.values()))))
        if func in _WATCH:
            for x in deferred:
                _watch(x, name_of(func))
            return func(*args, **kwargs)
        if is_operator(func):
            return _operate(func, args, kwargs, deferred)
        return on_plain(func, args, kwargs, partial(built, cause=name_of(func)))


def _operate(func: Any, args: Any, kwargs: dict[str, Any], deferred: list[Any]) -> Any:
    known = all(map(_follows_recipe, deferred)) and is_ordinary_state()
    is_use = known and func in USES and len(deferred) == 1
    if is_use and (result := _answer(func, USES[func], args, kwargs)) is not None:
        return result
    tapes, name = [x._memory.tape for x in deferred], name_of(func)
    for tape in tapes:
        tape.recording = known
        tape.operation = (
            name
            if known
            else f"{name}, after a write, under a checkpoint or outside inference_mode,"
        )
    try:
        result = _set_number(func, args, kwargs) or [func(*args, **kwargs)]
    finally:
        for tape in tapes:
            tape.recording, tape.operation = False, ""
    written = args[:1] if func is _T.__setitem__ else ()
    for x in filter(is_deferred, tensors_in((*result, *written)) if known else ()):
        x._node = _node_of(x)
        if (recipe := x._memory.recipe) and recipe.source.is_linear:
            _ = recipe.source.linear  # now, before anything that it is made of changes
    return result[0]


def _watch(x: DeferredLogits, name: str) -> None:
    if x._memory.tape.handed_over and x.requires_grad:
        raise RuntimeError(
            f"{name} cannot see these logits' gradient, since their head was fused; call it in the "
            "model, or in the function that is given as read"
        )
    build(x, name)


def _set_number(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """`x[..., classes] = number`, `x[mask] = number` and `index_fill`, as a `masked_fill`."""
    is_fill = func in (_T.index_fill, _T.index_fill_)
    if kwargs or not (is_fill or func is _T.__setitem__) or not is_deferred(x := args[0]):
        return None
    if not (x._memory.tape.recording and (grid := grid_of(x))):
        return None
    if not isinstance(value := args[-1], int | float):
        return None
    if is_fill:
        classes = args[2] if args[1] in (grid.axis, grid.axis - x.dim()) else None
    else:
        classes = _classes_of(args[1], x.dim()) if grid.axis == x.dim() - 1 else None
        # An assignment rounds its number, where `masked_fill` refuses one that is too large.
        rounded = torch.empty(1, dtype=x.dtype, device="cpu")
        rounded[0] = value
        value, key = rounded.item(), args[1]
        is_mask = type(key) is Tensor and key.dtype == torch.bool and key.device == x.device
        if is_mask and key.shape == x.shape[: key.dim()] and 0 not in x.stride():
            _T.masked_fill_(x, key.view(key.shape + (1,) * (x.dim() - key.dim())), value)
            return [None]
    if classes is None:
        return None
    mask = torch.zeros(grid.recipe.width, dtype=torch.bool, device=x.device)
    mask[classes] = True
    mask = mask.view(-1, *[1] * (x.dim() - 1 - grid.axis))
    result = (_T.masked_fill if func is _T.index_fill else _T.masked_fill_)(x, mask, value)
    return [result if is_fill else None]


def _classes_of(key: Any, axes: int) -> Any:
    """The last part of an index that takes all of every other axis."""
    if not (isinstance(key, tuple) and key):
        return None
    *leading, classes = key
    spans_rows = any(k is ... for k in leading) or len(leading) == axes - 1
    is_all = all(k is ... or (isinstance(k, slice) and k == slice(None)) for k in leading)
    one_axis = type(classes) in (int, slice, list) or getattr(classes, "ndim", 0) == 1
    return classes if spans_rows and is_all and one_axis else None


@cache
def _takes(use: Any, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(use).bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _own_grid(x: DeferredLogits, grid: Grid) -> Grid:
    """A slice that is used before the whole is normalised on its own."""
    if not saves_by_narrowing(grid.recipe, grid.size):
        return grid
    recipe = narrowed(grid.recipe, grid.in_source(x.device).flatten())
    return Grid(recipe, grid.axis, grid.shape, layout(grid.shape).stride(), 0)


def answer(func: Any, use: Any, args: Any) -> Any:
    """`func(*args)` by way of `use`, for a function that torch does not know. Or else None."""
    with torch._C.DisableTorchFunction():
        known = _follows_recipe(args[0]) and is_ordinary_state()
        return _answer(func, use, args, {}) if known else None


def _answer(func: Any, use: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args or not is_deferred(x := args[0]) or not (grid := grid_of(x)):
        return None
    if not (_takes(use, len(args), tuple(kwargs)) and grid.size):
        return None
    device, tape, args = x.device, x._memory.tape, args[1:]
    for weight in tape.weights:
        check_unchanged(weight)
    tracked, autocast = torch.is_grad_enabled() and x.requires_grad, autocast_dtype(device)
    as_now = partial(torch.autocast, device.type, autocast) if autocast else nullcontext

    def widens(reduction: Any) -> torch.dtype:
        if autocast is None:
            return x.dtype
        with as_now():
            return reduction(torch.zeros(1, dtype=x.dtype, device=device)).dtype

    if tracked:  # the caller may change an index before the backward pass
        args = [part.clone() if isinstance(part, Tensor) else part for part in args]
        kwargs = {key: y.clone() if isinstance(y, Tensor) else y for key, y in kwargs.items()}
    grid, result = _own_grid(x, grid), None
    # What the engine refuses, as a label that is the blank, is for torch to judge.
    with torch.set_grad_enabled(tracked), without_autocast(device), suppress(ValueError):
        result = use(Logits(grid, x.dtype, device, widens, tape), *args, **kwargs)
    for source in grid.recipe.source.with_operands():
        if source.is_measured and source.normalizer.awaits_backward:
            tape.held[source.normalizer.held] = source.roots
    if result is None:
        return None
    tape.answered = True

    def again(place: int, logits: Tensor) -> Tensor:
        with without_autocast(device), as_now():
            return tensors_in([func(logits, *args, **kwargs)])[place]

    # Never a view of what is kept here, since the caller may write to it.
    own = [
        linked(y, x, partial(again, place), use in LINEAR) if y.requires_grad else y.clone()
        for place, y in enumerate(tensors_in([result]))
    ]
    return own[0] if isinstance(result, Tensor) else type(result)(own)


def _whole_rows(x: Any, normalized: bool) -> Grid | None:
    grid = grid_of(x) if is_deferred(x) and _follows_recipe(x) else None
    if grid is None or not grid.recipe.source.is_linear or grid.axis != x.dim() - 1:
        return None
    if normalized and not grid.recipe.normalized:
        return None
    if autocast_dtype(x.device) not in (None, grid.recipe.source.linear.weight.dtype):
        build(x, "a change of autocast")
        return None
    return grid


def shared_grids(scores: Sequence[Tensor], normalized: bool, by_value: bool = True) -> list[Grid]:
    """Empty unless all are deferred, and one weight and one bias would make them.

    With `normalized`, a log-softmax must have followed the projection. Only `by_value` sees a
    write through `.data` between two projections, but it waits for the device.
    """
    with torch._C.DisableTorchFunctionSubclass():
        grids = [grid for x in scores if (grid := _whole_rows(x, normalized))]
    if len(grids) < len(scores):
        return []
    first, *others = (grid.recipe.source for grid in grids)
    return (
        grids if all(other is first or same_map(first, other, by_value) for other in others) else []
    )


def unpack(scores: Sequence[Any], normalized: bool) -> Projection:
    """What makes `scores`, for a loss that goes round them. Failing that, their own values.

    Those of separate passes must have been compared by value.
    """
    # A first reader with no gradient, as for a value to log, must still serve a later loss.
    with torch.enable_grad():
        if not (grids := shared_grids(scores, normalized, by_value=False)):
            return Projection(tuple(built(x, "the criterion") for x in scores))
        with torch._C.DisableTorchFunctionSubclass():
            parts = []
            for x, grid in zip(scores, grids, strict=True):
                x._memory.tape.handed_over = True
                parts.append(grid.linear() if x.requires_grad else grid.linear().detach())
    return Projection(tuple(part.features for part in parts), parts[0].weight, parts[0].bias)

"""Deferring the projections of code that knows nothing of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._engine import not_compiled
from . import weights
from .linear import borrowed_linear
from .tape import Tape
from .tensor import built, is_deferred

_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")
# FSDP frees a weight through its storage.
_WRITES = {"__setitem__", "storage", "untyped_storage", *(f"__i{name}__" for name in _ARITHMETIC)}


@dataclass(eq=False)
class Deferral:
    """A projection by a `[classes, D]` weight, and what built its logits, if anything did."""

    shape: tuple[int, ...]
    built_by: str | None = None
    in_vain: bool = False
    """Whether they were built after a pass over the tiles, which was then wasted."""

    def note_build(self, cause: str, in_vain: bool) -> None:
        self.built_by, self.in_vain = cause, in_vain


@cache
def _writes(name: str) -> bool:
    return name in _WRITES or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that a call would change, by torch's naming rules."""
    if _writes(getattr(func, "__name__", "")) or kwargs.get("inplace"):
        return args[:1] or list(kwargs.values())[:1]
    return args[1] if kwargs.get("max_norm") is not None and len(args) > 1 else kwargs.get("out")


def _memory(x: Any) -> int | None:
    has_memory = isinstance(x, Tensor) and not is_deferred(x) and x.layout == torch.strided
    return x.untyped_storage()._cdata if has_memory else None


def _is_in_a_function() -> bool:
    """An `autograd.Function`, as a re-entrant checkpoint is, turns both kinds of gradient off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Interception(TorchFunctionMode):
    def __init__(self, is_head: Callable[[tuple[int, ...]], bool]) -> None:
        super().__init__()
        self.is_head = is_head
        self.deferrals: list[Deferral] = []
        self.tapes: WeakSet[Tape] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and self.is_head(tuple(args[1].shape)):
            return self._defer(partial(func, *args, **kwargs), *args, **kwargs)
        is_product = func in _PRODUCTS and len(args) == 2 and not kwargs
        if is_product and isinstance(args[1], Tensor) and self.is_head(tuple(args[1].shape)[::-1]):
            return self._defer(partial(func, *args), args[0], args[1].T)
        if not torch.compiler.is_compiling() and weights.borrowed:
            written = _written(func, args, kwargs)
            if written is not None:
                self._before_write(func, written)
        return func(*args, **kwargs)

    @not_compiled
    def _defer(self, now: Callable[[], Tensor], hidden: Any, weight: Any, bias: Any = None) -> Any:
        self.deferrals.append(deferral := Deferral(tuple(weight.shape)))
        try:
            logits = now() if _is_in_a_function() else borrowed_linear(hidden, weight, bias)
        except ValueError:  # torch accepts more shapes, and has its own words for the rest
            logits = now()
        if is_deferred(logits):
            self.tapes.add(logits._tape)
            logits._tape.on_build.append(deferral.note_build)
        else:
            deferral.built_by = "it projects under a checkpoint, or with a special tensor"
        return logits

    @not_compiled
    def _before_write(self, func: Any, written: Any) -> None:
        memory = set(map(_memory, tree_leaves(written)))
        for alias in [x for x in weights.borrowed if _memory(x) in memory]:
            for tape in list(self.tapes):
                if any(weight is alias for weight in tape.whole.weights):
                    tape.whole.build(f"{func.__name__} of the projection's weight")
            weights.copy(alias)


@contextmanager
def _plain_for_functions() -> Iterator[None]:
    """An `autograd.Function` may hand its input to compiled code, which needs memory to read."""
    own = vars(Function)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not cls.__module__.startswith(str(__package__)):
            args = tuple(built(x, cls.__name__) for x in args)
        return own.__get__(None, cls)(*args, **kwargs)

    Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        Function.apply = own  # type: ignore[method-assign]


@contextmanager
def deferring(is_head: Callable[[tuple[int, ...]], bool]) -> Iterator[list[Deferral]]:
    """Defer each `F.linear` or `matmul` whose weight's shape, `[outputs, inputs]`, is a head's."""
    with _plain_for_functions(), _Interception(is_head) as mode:
        try:
            yield mode.deferrals
        except RuntimeError as error:
            if "Cannot access data pointer" not in str(error):
                raise
            raise RuntimeError(
                "compiled code was handed deferred logits, which have no memory; hand it "
                "logits.as_subclass(torch.Tensor), or use the criterion's name without fused_"
            ) from error

"""Deferring the projections of code that knows nothing of it.

The mode is on from a head to the end of the criterion. After the head it guards the weight, which
the logits have only borrowed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .._engine import not_compiled
from . import weights
from .linear import borrowed_linear
from .operators import may_write, name_of
from .patches import patch
from .tape import settle, unbuilt_tapes
from .tensor import is_deferred

_PRODUCTS = {F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}
# Under any mode these leave their fast path, which gives other values at padded positions.
_MODE_SHY = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)

IsHead = Callable[[tuple[int, ...]], bool]
_running = threading.local()
"""`mode` is that of this thread's innermost `deferring`."""


class Site(NamedTuple):
    """The method in which a head is projected."""

    module: nn.Module
    method: str


@dataclass(eq=False)
class Deferral:
    """A projection by a `[classes, D]` weight, and what built its logits, if anything did."""

    shape: tuple[int, ...]
    site: Site | None
    built_by: str | None = None
    stack: list[tuple[str, int]] = field(default_factory=list)
    """The files and lines that led to that, innermost first."""
    in_vain: bool = False
    """Whether they were built after a pass over the tiles, which was then wasted."""
    on_build: Callable[[Deferral], None] | None = None

    def made(self, logits: Any) -> bool:
        """Whether these logits, which are still deferred, come from it."""
        return self.note_build in logits._memory.tape.on_build

    def note_build(self, cause: str, frame: FrameType, in_vain: bool) -> None:
        self.built_by, self.in_vain = cause, in_vain
        self.stack = [(x.f_code.co_filename, x.f_lineno) for x in _frames(frame)]
        if self.on_build:
            self.on_build(self)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calling_site() -> Site | None:
    for frame in _frames(sys._getframe()):
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        is_method = callable(getattr(type(owner), code.co_name, None))
        if isinstance(owner, nn.Module) and is_method and not code.co_name.startswith("__"):
            return Site(owner, code.co_name)
    return None


def _storage_of(x: Tensor) -> int | None:
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x.untyped_storage()._cdata if not is_deferred(x) and torch._C._has_storage(x) else None


def _is_in_a_function() -> bool:
    """An `autograd.Function`, as a re-entrant checkpoint is, turns both kinds of gradient off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Interception(TorchFunctionMode):
    def __init__(self, at_sites: IsHead, elsewhere: IsHead) -> None:
        super().__init__()
        self.at_sites, self.elsewhere = at_sites, elsewhere
        self.deferrals: list[Deferral] = []
        self.sites: list[Site] = []
        """Those that are running."""
        self._outer, self._is_on = _get_current_function_mode_stack(), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and len(args) > 1:
            is_head = self.at_sites if self.sites else self.elsewhere
            shape = tuple(getattr(args[1], "shape", ()))
            if func is F.linear and is_head(shape):
                return self._defer(partial(func, *args, **kwargs), *args, **kwargs)
            if func is not F.linear and not kwargs and is_head(shape[::-1]):
                return self._defer(partial(func, *args), args[0], args[1].T)
        is_guarding = not torch.compiler.is_dynamo_compiling() and weights.borrowed.data
        if is_guarding and (written := may_write(func, args, kwargs)):
            _before_write(func, written)
        return func(*args, **kwargs)

    @not_compiled
    def _defer(self, now: Callable[[], Tensor], hidden: Any, weight: Any, bias: Any = None) -> Any:
        site = self.sites[-1] if self.sites else _calling_site()
        self.deferrals.append(deferral := Deferral(tuple(weight.shape), site))
        logits = None if _is_in_a_function() else borrowed_linear(hidden, weight, bias)
        if is_deferred(logits):
            logits._memory.tape.on_build.append(deferral.note_build)
            return logits
        deferral.note_build("a checkpoint, a transform or a special tensor", sys._getframe(), False)
        return now()

    def switch(self, on: bool) -> None:
        """It goes below the modes that the model has entered, since they are left before it is."""
        if on == self._is_on:
            return
        stack = _get_current_function_mode_stack()
        for _ in stack:
            torch._C._pop_torch_function_stack()
        if on:
            stack.insert(sum(mode in self._outer for mode in stack), self)
        else:
            stack = [mode for mode in stack if mode is not self]
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)
        self._is_on = on


@not_compiled
def _before_write(func: Any, written: list[Tensor]) -> None:
    with torch._C.DisableTorchFunction():
        storages = set(map(_storage_of, written))
        for alias in [x for x in weights.aliases() if _storage_of(x) in storages]:
            for tape in unbuilt_tapes():
                if any(weight is alias for weight in tape.weights):
                    tape.build(f"{name_of(func)} of the projection's weight")
            weights.copy(alias)


@not_compiled
def _arrive(site: Site) -> list[Site]:
    if (mode := getattr(_running, "mode", None)) is None:
        return [site]
    mode.switch(True)
    mode.sites.append(site)
    return mode.sites


def _at_site(site: Site, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    running = _arrive(site)
    try:
        return method(*args, **kwargs)
    finally:
        running.pop()


def _with_no_mode(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mode = getattr(_running, "mode", None)
        if module.training or mode is None or _get_current_function_mode_stack() != [mode]:
            return forward(module, *args, **kwargs)
        mode.switch(False)
        try:
            return forward(module, *args, **kwargs)
        finally:
            mode.switch(True)

    return call


@contextmanager
def deferring(
    is_head: IsHead, sites: Iterable[Site] | None = None, elsewhere: IsHead = lambda _: False
) -> Iterator[list[Deferral]]:
    """Defer each `F.linear` or `matmul` whose weight's shape, `[outputs, inputs]`, is a head's.

    With `sites`, nothing before these methods is watched, and outside them `elsewhere` judges.
    """
    mode = _Interception(is_head, is_head if sites is None else elsewhere)
    outer = getattr(_running, "mode", None)
    if outer is None:
        settle()
    with ExitStack() as undo:
        for kind in _MODE_SHY:
            undo.callback(patch(kind, "forward", _with_no_mode))
        for site in sites or ():
            undo.callback(patch(*site, partial(partial, _at_site, site)))
        undo.callback(setattr, _running, "mode", outer)
        undo.callback(mode.switch, False)
        _running.mode = mode
        # An earlier pass may have borrowed a weight that this one writes to.
        mode.switch(sites is None or bool(weights.borrowed))
        try:
            yield mode.deferrals
        except RuntimeError as error:
            if "Cannot access data pointer" not in str(error):
                raise
            raise RuntimeError(
                "compiled code was handed deferred logits, which have no memory; hand it "
                "logits.as_subclass(torch.Tensor), or use the criterion's name without fused_"
            ) from error

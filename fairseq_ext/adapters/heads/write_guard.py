"""Stopping a pass before it writes to a parameter.

We never put a parameter back, so a pass that has changed one could not be undone and repeated.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..model import weights
from .placeholder import NotFusable

_ARITHMETIC = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that a call would change, by torch's naming rules."""
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _ASSIGNMENTS or func == _SET_DATA or kwargs.get("inplace"):
        return args[:1] or list(kwargs.values())[:1]
    if func in (F.embedding, F.embedding_bag) and kwargs.get("max_norm") is not None:
        return args[1]
    return kwargs.get("out")


def _memory(tensor: Tensor) -> int:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (plain and tensor.untyped_storage().data_ptr()) or id(tensor)


class WriteGuard(TorchFunctionMode):
    """Raises `NotFusable` instead of a call that would change a parameter, through any view."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    @cached_property
    def _parameters(self) -> set[int]:
        return set(map(_memory, weights(self._model)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tree_leaves(_written(func, args, kwargs)):
            if isinstance(tensor, Tensor) and _memory(tensor) in self._parameters:
                raise NotFusable("the model changes a parameter in its forward pass")
        return func(*args, **kwargs)


@contextmanager
def guarding_whole_pass(model: nn.Module) -> Iterator[None]:
    # FSDP swaps its shards for whole weights as the layers run.
    if any(hasattr(parameter, "_is_sharded") for parameter in model.parameters()):
        yield
        return
    # Under the guard, a compiled model would be compiled again, for this one pass.
    compiling = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    eagerly = torch.compiler.set_stance("force_eager") if compiling else nullcontext()
    with eagerly, WriteGuard(model):
        yield

"""What is known of torch's Python functions. Any other may do anything with a tensor's memory."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_MODULES = (None, "torch", "torch._tensor", "torch.functional", "torch._C._nn", "torch._C._special")
# Methods that the dispatcher knows by another name, or that only look at the shape.
_METHODS = {"float", "double", "half", "bfloat16", "cpu", "cuda", "type", "new", "new_tensor"}
_METHODS |= {"nelement", "ndimension", "__len__", "__rmatmul__", "bool", "int", "long"}
_METHODS |= {f"__r{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_WRITES = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)}


def _is_property(func: Any) -> bool:
    return inspect.isgetsetdescriptor(getattr(func, "__self__", None))


def name_of(func: Any) -> str:
    return getattr(func.__self__ if _is_property(func) else func, "__name__", str(func))


@lru_cache(4096)
def is_operator(func: Any) -> bool:
    """Whether it reaches a tensor's values through torch's dispatcher alone."""
    if _is_property(func):
        return True
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(func).startswith("aten.")
    name, module = name_of(func), getattr(func, "__module__", None)
    is_dunder = name.startswith("__")
    known = name in _METHODS or (name in vars(operator) if is_dunder else hasattr(aten, name))
    return module == "torch.nn.functional" or (known and module in _MODULES)


@lru_cache(4096)
def _is_in_place(func: Any) -> bool:
    name = name_of(func).partition(".")[0]
    return name in _WRITES or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
    return found


def may_write(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that a call may change. An operator says so by its name or its keywords."""
    if not is_operator(func) or kwargs.get("max_norm") is not None:
        return tensors_in((*args, *kwargs.values()))
    if _is_in_place(func) or kwargs.get("inplace"):
        return tensors_in(args[:1] or list(kwargs.values())[:1])
    return tensors_in([kwargs["out"]]) if "out" in kwargs else []

"""GELU without its round trip through fp32.

fairseq widens the input and narrows the result. A GPU's kernel does both in its registers, so the
same numbers take a quarter of the traffic, and the backward pass keeps half as much.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

# A CPU picks its approximation by the dtype, the layout and the length, so a few last bits differ.
_DEVICES = ("cuda", "meta")
# It came with torch 2.8.
_saving_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_layers: WeakKeyDictionary[nn.Module, list[tuple[ref[nn.Module], Any]]] = WeakKeyDictionary()


def _round_trip(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x.float()).type_as(x)


def _is_round_trip(function: Any) -> bool:
    """By its code, since a copy of fairseq may have another function under the name."""
    if not isinstance(function, FunctionType) or function.__globals__.get("torch") is not torch:
        return False
    theirs, ours = function.__code__, _round_trip.__code__
    return (theirs.co_code, theirs.co_names) == (ours.co_code, ours.co_names)


@cache
def gelu_is_exact(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel gives the round trip's value and gradient, for every number of `dtype`."""
    if device.type not in _DEVICES or dtype not in (torch.float16, torch.bfloat16):
        return False
    if device.type == "meta":
        return True
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).nan_to_num()
    upstream = torch.arange(len(x), device=device).sin().mul(8).to(dtype)
    backward = torch.ops.aten.gelu_backward
    direct = torch.stack([torch.nn.functional.gelu(x), backward(upstream, x)])
    wide = torch.stack([_round_trip(x), backward(upstream.float(), x.float()).to(dtype)])
    return torch.equal(direct, wide)


def _gelu(x: Tensor) -> Tensor:
    # torch's `checkpoint` sets such hooks. It runs stock's code later, and wants the same tensors.
    if _saving_hooks(True) is None and gelu_is_exact(x.device, x.dtype):
        return torch.nn.functional.gelu(x)
    return torch.nn.functional.gelu(x.float()).type_as(x)


# `torch.compile` traces this instead, and fuses the round trip itself.
vars(_gelu)["_torchdynamo_inline"] = _round_trip


@contextmanager
def direct_gelu(model: Any) -> Iterator[None]:
    if (layers := _layers.get(model)) is None:
        found = ((x, vars(x).get("activation_fn")) for x in model.modules() if _saving_hooks)
        layers = _layers[model] = [(ref(x), own) for x, own in found if _is_round_trip(own)]
    changed = []
    for layer, function in layers:
        attributes = getattr(layer(), "__dict__", {})
        if attributes.get("activation_fn") is function:
            attributes["activation_fn"] = _gelu
            changed.append((attributes, function))
    try:
        yield
    finally:
        for attributes, function in changed:
            if attributes.get("activation_fn") is _gelu:
                attributes["activation_fn"] = function

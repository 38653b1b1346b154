"""The two ways in which torch hands on a tensor's memory without asking the tensor."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from .detour import Anchor
from .dispatch import build
from .operators import tensors_in
from .patches import patch
from .tape import Tape
from .tensor import built, is_deferred

_DATA = vars(torch._C.TensorBase)["data"]


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """An `autograd.Function` may hand its input to compiled code, which needs memory to read."""
    if cls is not Anchor:
        for x in filter(is_deferred, tensors_in((*args, *kwargs.values()))):
            build(x, cls.__name__)
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


class _Data:
    """`buffer.data = logits` takes their storage."""

    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        return _DATA.__get__(tensor, kind)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if is_deferred(tensor):
            build(tensor, "data")
        _DATA.__set__(tensor, built(value, "data"))


def guard(tape: Tape) -> None:
    """For as long as it lives."""
    # Every `Function.apply` ends there, even one that was bound at import.
    weakref.finalize(tape, patch(_SingleLevelFunction, "apply", lambda _: classmethod(_apply)))
    weakref.finalize(tape, patch(Tensor, "data", lambda _: _Data()))

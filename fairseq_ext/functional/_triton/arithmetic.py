"""What the kernels share. Exponentials and logarithms are in base 2, which is one instruction."""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

BITS, NATS = tl.constexpr(1 / math.log(2)), tl.constexpr(math.log(2))
# Neither the interpreter nor AMD's compiler reads NVIDIA's assembly.
_NO_PTX = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1" or torch.version.hip is not None)


def kernel(function: Callable[..., None]) -> Any:
    """Left to itself, Triton would compile again as sizes and offsets change alignment."""
    names = inspect.signature(function).parameters
    varying = [name for name in names if name != "tile" and not name.isupper()]
    return triton.jit(function, do_not_specialize=varying)


@triton.jit
def load(row: tl.tensor, columns: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < length, other=float("-inf")).to(tl.float32)


@triton.jit
def store(row: tl.tensor, columns: tl.tensor, length: tl.tensor, values: tl.tensor) -> None:
    tl.store(row + columns, values.to(row.dtype.element_ty), mask=columns < length)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    """To about 2⁻²² near 1. `tl.log2` is exact to the last bit, in some twenty instructions."""
    if _NO_PTX:
        result = tl.log2(x)
    else:
        result = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    return result


@triton.jit
def gap(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a - b, and 0 where both are -inf."""
    equal = a == b
    return tl.where(equal, 0.0, a) - tl.where(equal, 0.0, b)

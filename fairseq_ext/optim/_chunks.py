"""Half-precision gradients pass through one small fp32 buffer, a chunk of the model at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ._kernel import AdamStep, Kernel, Operands

# On a GPU a chunk is what one launch over a list of tensors can take. On a CPU it stays in cache.
_GPU_CHUNK, _CPU_CHUNK = 2**24, 2**19
_FEWEST_CHUNKS, _SMALL = 8, 1024
# The kernels read 16 bytes at a time, if the address allows.
_ALIGNMENT = 4


class Piece(NamedTuple):
    """Some `rows` of a parameter, or with None all of it, and their place in the buffer."""

    parameter: Tensor
    rows: slice | None
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]

    def within(self, buffer: Tensor) -> Tensor:
        like = self.of(self.parameter.data)
        return buffer[self.offset : self.offset + like.numel()].view(like.shape)


def _row_size(parameter: Tensor) -> int:
    return parameter.shape[1:].numel()


def buffer_size(parameters: Sequence[Tensor]) -> int:
    most = _CPU_CHUNK if parameters[0].device.type == "cpu" else _GPU_CHUNK
    share = -(-sum(parameter.numel() for parameter in parameters) // _FEWEST_CHUNKS)
    return max(min(most, share), *map(_row_size, parameters))


@contextmanager
def lent_memory(buffers: Sequence[Tensor]) -> Iterator[None]:
    """Between steps the buffers and their views have none, so they add nothing to a pass's peak."""
    for buffer in buffers:
        if not buffer.untyped_storage().nbytes():
            buffer.untyped_storage().resize_(buffer.nbytes)
    try:
        yield
    finally:
        for buffer in buffers:
            buffer.untyped_storage().resize_(0)


def in_even_parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For a CPU's norm, which has a cost for each tensor, widens it whole, and loses digits."""
    small, parts = [], []
    for tensor in tensors:
        if tensor.numel() <= _SMALL:
            small.append(tensor)
        else:
            parts += tensor.flatten().split(_CPU_CHUNK)
    return [*parts, torch._utils._flatten_dense_tensors(small)] if small else parts


def _spans(parameter: Tensor, size: int) -> Sequence[slice | None]:
    """Only a parameter that is larger than the buffer is cut."""
    if parameter.numel() <= size:
        return [None]
    height = size // _row_size(parameter)
    return [slice(start, start + height) for start in range(0, len(parameter), height)]


def cut(parameters: Sequence[Tensor], size: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    offset = 0
    for parameter in parameters:
        for rows in _spans(parameter, size):
            count = (parameter if rows is None else parameter.data[rows]).numel()
            if offset + count > size:
                yield pieces
                pieces, offset = [], 0
            pieces.append(Piece(parameter, rows, offset))
            offset += count + -count % _ALIGNMENT
    yield pieces


class Chunk:
    """The views that one step after another uses.

    Args:
        masters: each parameter's fp32 weights. Without them, the weights pass through the second
            row of `buffers` as the gradients pass through the first.
    """

    def __init__(
        self,
        pieces: list[Piece],
        state: Mapping[Tensor, Mapping[str, Tensor]],
        masters: Mapping[Tensor, Tensor],
        buffers: Sequence[Tensor],
    ) -> None:
        self._has_masters = bool(masters)
        self._sources = [(piece.parameter, piece.rows) for piece in pieces]
        self._operands = Operands(
            [x.of(masters[x.parameter]) if masters else x.within(buffers[1]) for x in pieces],
            [x.within(buffers[0]) for x in pieces],
            [x.of(state[x.parameter]["exp_avg"]) for x in pieces],
            [x.of(state[x.parameter]["exp_avg_sq"]) for x in pieces],
        )

    def update(self, kernel: Kernel, step: AdamStep) -> None:
        operands, wide, narrow, absent, own = self._operands, [], [], [], []
        for (parameter, rows), view in zip(self._sources, operands.gradients, strict=True):
            # Read anew, since quant-noise gives a parameter other memory in each pass.
            weight, gradient = parameter.data, parameter.grad
            own.append(weight if rows is None else weight[rows])
            if gradient is None:
                absent.append(view)
            else:
                wide.append(view)
                narrow.append(gradient if rows is None else gradient[rows])
        if absent:
            torch._foreach_zero_(absent)
        if wide:
            torch._foreach_copy_(wide, narrow)
        if not self._has_masters:
            torch._foreach_copy_(operands.weights, own)
        kernel(operands, step)
        torch._foreach_copy_(own, operands.weights)

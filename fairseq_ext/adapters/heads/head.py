"""A batch after the model's forward pass, as a loss over the vocabulary needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...functional import LogProbs, to_device


@dataclass(frozen=True)
class Head:
    """A batch after the model's forward pass. It suits any `functional.linear_*` loss as it is.

    Attributes:
        features: `[..., D]`, what the projection would be given.
        weight: `[V, D]`. If the head is not fused, `features` are already the model's scores, and
            this says which kind: `functional.LOG_PROBS`, or None for logits.
        bias: `[V]` or None.
        target: `[...]`, with the padding index wherever a position is not to be scored.
        ntokens: how many positions are scored.
        output: what the model returned. If the head is fused, the logits in it are deferred.
        reading: what `read` made of the first view's output, if it was given.
        host_target: `target` on the CPU, which spares a `linear_*` loss its wait for a GPU.
    """

    features: Tensor
    weight: Tensor | LogProbs | None
    bias: Tensor | None
    target: Any
    ntokens: int
    output: Any
    reading: Any = None
    host_target: Any = None
    _select: Callable[[Tensor], Tensor] | None = None

    @property
    def vocab_size(self) -> int:
        return len(self.weight) if isinstance(self.weight, Tensor) else self.features.shape[-1]

    def per_position(self, values: Tensor) -> Tensor:
        """Lines values up with `target`: `[B]` per sentence, or `[B, T, ...]` per position."""
        return values if self._select is None else self._select(values)


def _check(grid: Sequence[int], values: Tensor) -> None:
    if values.shape[:2] not in (grid[:1], grid[:2]):
        raise ValueError(
            f"give a value for each sentence, {tuple(grid[:1])}, or a shape that starts with the "
            f"batch's positions, {tuple(grid[:2])}; got {tuple(values.shape)}"
        )


def at_places(grid: Sequence[int], sentence: Tensor, place: Tensor, values: Tensor) -> Tensor:
    """For a head that has only some positions of a batch of shape `grid`."""
    _check(grid, values)
    values = to_device(values, sentence.device)
    return values[sentence] if values.dim() == 1 else values[sentence, place]


def after_prefix(grid: Sequence[int], prefix: int, shape: Sequence[int], values: Tensor) -> Tensor:
    """For a head that has the others. A model may have flattened its targets to `shape`."""
    _check(grid, values)
    if values.dim() > 1:
        return values[:, prefix:].reshape(*shape, *values.shape[2:])
    if len(shape) == 1:
        return values.repeat_interleave(shape[0] // len(values))
    return values.view(-1, *[1] * (len(shape) - 1)).expand(*shape)

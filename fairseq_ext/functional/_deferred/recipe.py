"""What the rows of deferred logits are, in terms of features and a weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import without_autocast
from .normalizer import Normalizer

_KEEP_CONTIGUOUS = (None, torch.preserve_format, torch.contiguous_format)


def layout(like: Any, dtype: torch.dtype | None = None, **how: Any) -> Tensor:
    """A tensor with no values, of a shape or like another. No profiler is to count it."""
    with torch._C._DisableTorchDispatch():
        if isinstance(like, Tensor):
            # torch works other strides out in Python, which takes a while.
            if not (like.is_contiguous() and how.get("memory_format") in _KEEP_CONTIGUOUS):
                return torch.empty_like(like, dtype=dtype, **how)
            like, dtype = like.shape, dtype or like.dtype
        return torch.empty(tuple(like), dtype=dtype, device="meta")


class Linear(NamedTuple):
    """`[rows, D]`, `[V, D]`, and `[V]` or None. The bias may have a wider dtype."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None

    def detach(self) -> Linear:
        bias = None if self.bias is None else self.bias.detach()
        return Linear(self.features.detach(), self.weight.detach(), bias)

    @property
    def needs_gradient(self) -> bool:
        return any(x is not None and x.requires_grad for x in self)

    @property
    def rounded_bias(self) -> Tensor | None:
        """A mask of -1e9 stays finite in fp16."""
        bias, dtype = self.bias, self.weight.dtype
        if bias is None or bias.dtype == dtype:
            return bias
        limits = torch.finfo(dtype)
        return bias.where(bias.isinf(), bias.clamp(limits.min, limits.max)).to(dtype)


class Source:
    """`count` rows of logits, which share one normaliser.

    Args:
        make: is called later, since a rule runs below autograd.
        origin: the model's own weight and bias, and then each change to them with its operands.
        gain: the factor that has been folded into fp16 features.
    """

    def __init__(
        self, count: int, make: Callable[[], Linear], origin: tuple[Any, ...], gain: float = 1.0
    ) -> None:
        self.count, self._make, self.origin, self.gain = count, make, origin, gain

    @cached_property
    def linear(self) -> Linear:
        with torch.enable_grad():
            return vars(self).pop("_make")()

    @cached_property
    def normalizer(self) -> Normalizer:
        features, weight, _ = linear = self.linear
        # A first use with no gradient, as for an accuracy, must still serve a later loss.
        as_projected = torch.inference_mode(features.is_inference())
        with as_projected, torch.enable_grad(), without_autocast(weight.device):
            return Normalizer(features, weight, linear.rounded_bias)

    @property
    def is_measured(self) -> bool:
        return "normalizer" in vars(self)


@dataclass(frozen=True)
class Recipe:
    """A slot's contents: for each of its rows, which one of `source`; None if all, in order."""

    source: Source
    width: int
    rows: Tensor | None = None
    normalized: bool = False

    def values(self, dtype: torch.dtype) -> Tensor:
        """`[rows, width]`, from the features and the weight."""
        features, weight, bias = self.source.linear
        features = features if self.rows is None else features.index_select(0, self.rows)
        logits = features.mm(weight.T).to(dtype)
        logits = logits if bias is None else logits.add_(bias)
        return logits.log_softmax(-1) if self.normalized else logits


class Grid(NamedTuple):
    """A tensor whose `axis` runs over the classes, and whose other axes over whole rows."""

    recipe: Recipe
    axis: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    first: int

    @classmethod
    def of(cls, recipe: Recipe, shape: Any, strides: Any, offset: int) -> Grid | None:
        width = recipe.width
        axis = next(
            (n for n, x in enumerate(zip(shape, strides, strict=True)) if x == (width, 1)), -1
        )
        others = [(shape[n], strides[n] * (shape[n] > 1)) for n in range(len(shape)) if n != axis]
        if axis < 0 or offset % width or any(stride % width for _, stride in others):
            return None
        sizes, steps = tuple(n for n, _ in others), tuple(x // width for _, x in others)
        return cls(recipe, axis, sizes, steps, offset // width)

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def is_whole_source(self) -> bool:
        """In its order, too."""
        if self.recipe.rows is not None or self.size != self.recipe.source.count:
            return False
        return all(
            size < 2 or step == torch.Size(self.shape[n + 1 :]).numel()
            for n, (size, step) in enumerate(zip(self.shape, self.steps, strict=True))
        )

    def in_source(self, device: torch.device) -> Tensor:
        """Each one's row of the source."""
        rows = self.recipe.rows
        rows = torch.arange(self.recipe.source.count, device=device) if rows is None else rows
        return rows.as_strided(self.shape, self.steps, rows.storage_offset() + self.first)

    def linear(self) -> Linear:
        """With features of this tensor's own shape, for the engine."""
        linear = self.recipe.source.linear
        return Linear(self.select(linear.features), linear.weight, linear.rounded_bias)

    def select(self, values: Tensor) -> Tensor:
        """From a value, or a vector, for each row of the source."""
        if not self.is_whole_source:
            values = values.index_select(0, self.in_source(values.device).flatten())
        return values.view(self.shape + values.shape[1:])

"""What the rows of deferred logits are, in terms of features and a weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._engine import accumulation_dtype, without_autocast
from .normalizer import Normalizer
from .program import Formula, Index, Part, Program, take, within

_KEEP_CONTIGUOUS = (None, torch.preserve_format, torch.contiguous_format)
# A head whose logits an expression has needed keeps them from its first use on, so that they are
# projected once. This many projections with no expression end that.
_PATIENCE = 8
kept_lately = WeakTensorKeyDictionary()
# A head whose rows have been compared with a tensor, with a gradient or without. That may hold some
# of the rows' own values, so from then on those are read from the same logits, to the last bit.
compared = WeakTensorKeyDictionary()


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

    @property
    def rest_of_bias(self) -> Tensor | None:
        """What that has lost."""
        bias, rounded = self.bias, self.rounded_bias
        return None if bias is rounded else (bias - rounded).detach().nan_to_num()  # type: ignore[operator]


class Source:
    """`count` rows of logits, which share one normaliser, or of an expression, or of both.

    Args:
        make: is called later, since a rule runs below autograd. An expression has none.
        origin: the model's own weight and bias, and then each change to them with its operands.
        roots: stand for the projections that its gradient reaches. With none, it is its own.
        gain: the factor that has been folded into fp16 features.
    """

    def __init__(
        self,
        count: int,
        make: Callable[[], Linear] | None = None,
        origin: tuple[Any, ...] = (),
        roots: frozenset[object] = frozenset(),
        gain: float = 1.0,
        formula: Formula | None = None,
    ) -> None:
        self.count, self._make, self.origin, self.gain = count, make, origin, gain
        self.formula, self.is_linear = formula, make is not None
        self.is_kept = False
        """Whether an expression has needed all of its logits."""
        for part in formula.parts if formula else ():
            roots |= (
                part.source.roots if part.tracked and isinstance(part.source, Source) else set()
            )
        self.roots: frozenset[object] = roots or frozenset([object()])

    @cached_property
    def linear(self) -> Linear:
        with torch.enable_grad():
            return vars(self).pop("_make")()

    @cached_property
    def normalizer(self) -> Normalizer:
        features, weight, _ = linear = self.linear
        if whole := self.will_be_kept:
            kept_lately[self._head] -= 1
        # A first use with no gradient, as for an accuracy, must still serve a later loss.
        as_projected = torch.inference_mode(features.is_inference())
        with as_projected, torch.enable_grad(), without_autocast(weight.device):
            return Normalizer(features, weight, linear.rounded_bias, whole)

    @property
    def is_measured(self) -> bool:
        return "normalizer" in vars(self)

    @property
    def is_alone(self) -> bool:
        """Whether a loss may take a pass of its own, since no other use is known to share it."""
        return self.is_linear and not (self.is_measured or self.will_be_kept)

    @property
    def most_picks(self) -> int:
        """More rows of the weight for each position would take more room than its logits."""
        width, size = self.linear.weight.shape
        return max(1, width // size // 2)

    @property
    def requires_grad(self) -> bool:
        return self.formula.needs_gradient if self.formula else self.linear.needs_gradient

    def with_operands(self) -> set[Source]:
        parts = self.formula.parts if self.formula else []
        sources = [x.source for x in parts if isinstance(x.source, Source)]
        return {self}.union(*(x.with_operands() for x in sources))

    @property
    def _head(self) -> Tensor:
        return self.origin[0] if self.origin[0]._base is None else self.origin[0]._base

    def note_comparison(self) -> None:
        for x in (x for x in self.with_operands() if x.is_linear):
            compared[x._head] = sorted({*compared.get(x._head, ()), x.requires_grad})

    @property
    def is_compared(self) -> bool:
        linear = (x for x in self.with_operands() if x.is_linear)
        return any(x.requires_grad in compared.get(x._head, ()) for x in linear)

    @property
    def will_be_kept(self) -> bool:
        return bool(
            kept_lately.data
            and self.is_linear
            and kept_lately.get(self._head)
            and self.requires_grad
        )

    def logits(self) -> Tensor:
        """All of them in the model's dtype, kept until the backward pass."""
        features, self.is_kept = self.linear.features, True
        with torch.inference_mode(features.is_inference()), torch.no_grad():
            if self.requires_grad:
                kept_lately[self._head] = _PATIENCE
            if self.requires_grad and self.normalizer.awaits_backward:
                return self.normalizer.logits()
            return self._constant_logits

    @cached_property
    def _constant_logits(self) -> Tensor:
        return self.values(None)

    def values(self, rows: Index | None) -> Tensor:
        """These rows' logits, projected anew."""
        features, weight, _ = self.linear
        return F.linear(take(features, rows), weight, self.linear.rounded_bias)

    def pick(self, rows: Tensor, classes: Tensor, normalized: bool) -> Tensor:
        """`[n, K]` classes of n rows, in at least fp32."""
        (features, weight, bias), normalizer, shape = self.linear, self.normalizer, classes.shape
        with torch.no_grad():
            chosen = weight.index_select(0, classes := classes.flatten()).view(*shape, -1)
            chosen = chosen.to(accumulation_dtype(weight.dtype))
            logits = chosen.mul_(features.index_select(0, rows)[:, None]).sum(-1).flatten()
            logits = logits if bias is None else logits.add_(bias[classes])
        rows = rows[:, None].expand(shape).flatten()
        logits = normalizer.pick(rows, classes, logits)
        if normalized:
            logits = logits - normalizer.maximum[rows] - normalizer.log_sum.index_select(0, rows)
        return logits.view(shape)


def applied(formula: Formula, count: int, dtype: torch.dtype) -> Part:
    return Part(Source(count, formula=formula), range(count), dtype, formula=formula)


@dataclass(frozen=True)
class Recipe:
    """A slot's contents: for each of its rows, which one of `source`; None if all, in order."""

    source: Source
    width: int
    rows: Tensor | None = None
    normalized: bool = False

    def part(self, rows: Index, dtype: torch.dtype, tracked: bool = True) -> Part:
        """These rows of the source, as an operand."""
        wide = accumulation_dtype(dtype) if self.normalized else dtype
        formula = None if self.source.is_measured else self.source.formula
        part = Part(self.source, rows, wide, tracked, formula)
        if self.normalized:
            return applied(Formula(torch.log_softmax, part, -1), len(rows), dtype)
        return part

    def values(self, dtype: torch.dtype) -> Tensor:
        """`[rows, width]`, from the features and the weight."""
        if not self.source.is_linear:
            rows = range(self.source.count) if self.rows is None else self.rows
            formula = Formula(torch.detach, self.part(rows, dtype))
            return Program([formula], len(rows)).evaluate_afresh()
        features, weight, bias = self.source.linear
        logits = take(features, self.rows).mm(weight.T).to(dtype)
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
        width, axis, sizes, steps = recipe.width, -1, [], []
        for n, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if axis < 0 and (size, stride) == (width, 1):
                axis = n
            elif size > 1 and stride % width:
                return None
            else:
                sizes.append(size)
                steps.append(stride // width if size > 1 else 0)
        if axis < 0 or offset % width:
            return None
        return cls(recipe, axis, tuple(sizes), tuple(steps), offset // width)

    @classmethod
    def of_some_classes(
        cls, recipe: Recipe, dtype: torch.dtype, shape: Any, strides: Any, offset: int
    ) -> Grid | None:
        """A slice of the last axis is a view, and its rows are an expression."""
        if not shape or shape[-1] < 2 or strides[-1] < 1:
            return None
        start, width = offset % recipe.width, recipe.width
        stop = start + (shape[-1] - 1) * strides[-1] + 1
        grid = cls.of(recipe, (*shape[:-1], width), (*strides[:-1], 1), offset - start)
        if grid is None or stop > width or grid.axis != len(shape) - 1:
            return None
        whole = recipe.part(range(count := recipe.source.count), dtype)
        formula = Formula(torch.ops.aten.slice.Tensor, whole, 1, start, stop, strides[-1])
        return grid._replace(recipe=Recipe(Source(count, formula=formula), shape[-1], recipe.rows))

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def is_run(self) -> bool:
        """Whether its rows follow one another in the slot."""
        return all(
            size < 2 or step == torch.Size(self.shape[n + 1 :]).numel()
            for n, (size, step) in enumerate(zip(self.shape, self.steps, strict=True))
        )

    @property
    def is_whole_source(self) -> bool:
        """In its order, too."""
        return self.recipe.rows is None and self.size == self.recipe.source.count and self.is_run

    def in_source(self, device: torch.device) -> Tensor:
        """Each one's row of the source."""
        rows = self.recipe.rows
        rows = torch.arange(self.recipe.source.count, device=device) if rows is None else rows
        return rows.as_strided(self.shape, self.steps, rows.storage_offset() + self.first)

    def part(self, dtype: torch.dtype, tracked: bool, device: torch.device) -> Part:
        run, rows = range(self.first, self.first + self.size), self.recipe.rows
        if not self.is_run:
            return self.recipe.part(self.in_source(device).flatten(), dtype, tracked)
        return self.recipe.part(run if rows is None else within(rows, run), dtype, tracked)

    def linear(self) -> Linear:
        """With features of this tensor's own shape, for the engine."""
        linear = self.recipe.source.linear
        return Linear(self.select(linear.features), linear.weight, linear.rounded_bias)

    def select(self, values: Tensor) -> Tensor:
        """From a value, or a vector, for each row of the source."""
        if not self.is_whole_source:
            values = values.index_select(0, self.in_source(values.device).flatten())
        return values.view(self.shape + values.shape[1:])

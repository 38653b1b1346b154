"""The operations that give a projection again, so that its logits need not be kept.

A rule takes the arguments that the dispatcher gives, with an `Operand` for each deferred tensor.
It returns None where it does not apply, and the general rule is then tried.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import accumulation_dtype
from .program import Formula
from .recipe import Grid, Linear, Recipe, Source, layout

aten = torch.ops.aten

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A factor is folded into the features, so fp16 must hold them and the logits after it.
_MOST_FP16_GAIN = 32


class Operand(NamedTuple):
    grid: Grid
    like: Tensor
    """On the meta device, with its shape, strides and dtype."""
    device: torch.device
    tracked: bool
    """Whether the result's gradient reaches it."""

    def linear(self) -> Linear:
        linear = self.grid.recipe.source.linear
        return linear if self.tracked else linear.detach()

    @property
    def classes_last(self) -> bool:
        return self.grid.axis == self.like.dim() - 1


class Result(NamedTuple):
    recipe: Recipe
    like: Tensor


def _laid_out(x: Operand, like: Tensor, recipe: Recipe) -> Result | None:
    """The rows of `x` again, in new memory that is laid out as `like` is."""
    grid = Grid.of(recipe, like.shape, like.stride(), 0)
    if grid is None or grid.axis != x.grid.axis:
        return None
    if recipe.rows is None and grid.steps == x.grid.steps and grid.size == recipe.source.count:
        return Result(recipe, like)
    index = torch.empty(grid.size, dtype=torch.long, device=x.device)
    index.as_strided(grid.shape, grid.steps).copy_(x.grid.in_source(x.device))
    return Result(narrowed(recipe, index), like)


def _copy(
    x: Operand, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any
) -> Any:
    is_plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    if not is_plain or device not in (None, x.device) or (dtype or x.like.dtype) not in DTYPES:
        return None
    like = layout(x.like, dtype, memory_format=memory_format or torch.preserve_format)
    return _laid_out(x, like, x.grid.recipe)


def _log_softmax(x: Operand, dim: int, half_to_float: bool) -> Result | None:
    if dim % x.like.dim() != x.grid.axis:
        return None
    like = layout(x.like.shape, torch.float32 if half_to_float else x.like.dtype)
    result = _laid_out(x, like, x.grid.recipe)
    return result and Result(replace(result.recipe, normalized=True), like)


def saves_by_narrowing(recipe: Recipe, count: int) -> bool:
    """Rows that share a normaliser, or are about to, stay together."""
    source = recipe.source
    is_shared = recipe.normalized or source.is_measured or not source.is_linear
    return not is_shared and count < source.count


def narrowed(recipe: Recipe, index: Tensor) -> Recipe:
    """These rows of the source. If that saves work, no others are projected."""
    source = recipe.source
    if not saves_by_narrowing(recipe, len(index)):
        return replace(recipe, rows=index)

    def make() -> Linear:
        return source.linear._replace(features=source.linear.features.index_select(0, index))

    return Recipe(Source(len(index), make, source.origin, source.roots, source.gain), recipe.width)


def _chosen(x: Operand, index: Tensor) -> Result:
    recipe = narrowed(x.grid.recipe, index.flatten())
    return Result(recipe, layout((*index.shape, recipe.width), x.like.dtype))


def _index(x: Operand, indices: Sequence[Tensor | None]) -> Result | None:
    masks = (torch.bool, torch.uint8)
    if any(isinstance(i, Operand) for i in indices):
        return None
    axes = sum(i.dim() if i is not None and i.dtype in masks else 1 for i in indices)
    if not x.classes_last or axes >= x.like.dim():
        return None
    return _chosen(x, aten.index(x.grid.in_source(x.device), indices))


def _index_select(x: Operand, dim: int, index: Tensor) -> Result | None:
    if isinstance(index, Operand) or not x.classes_last:
        return None
    if (dim := dim % x.like.dim()) == x.grid.axis:
        return None
    return _chosen(x, x.grid.in_source(x.device).index_select(dim, index))


def _is_same(a: Any, b: Any) -> bool:
    """A model may take the same slice of a parameter anew in each pass."""
    if a is b or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a is b or (type(a) is type(b) and a == b)
    return a._base is not None and a._base is b._base and a.is_set_to(b)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or a.equal(b)


def same_map(a: Source, b: Source, by_value: bool = True) -> bool:
    """Whether one weight and bias serve both, in the values and in the gradient."""
    if len(a.origin) != len(b.origin) or not all(map(_is_same, a.origin, b.origin)):
        return False
    pairs: Any = zip(a.linear[1:], b.linear[1:], strict=True)
    return all(
        x is None
        or (
            (x.requires_grad, x.dtype) == (y.requires_grad, y.dtype)
            and (not by_value or _equal(x, y))
        )
        for x, y in pairs
    )


def _join(join: Any, parts: Sequence[Any], dim: int = 0) -> Result | None:
    x = parts[0]
    if not all(isinstance(part, Operand) and part.classes_last for part in parts):
        return None
    recipe, axes = x.grid.recipe, x.like.dim() + (join is torch.stack)
    kinds = {(p.grid.recipe.normalized, p.tracked, p.like.dtype, p.like.dim()) for p in parts}
    if len(kinds) > 1 or (dim := dim % axes) == axes - 1:
        return None
    sources = list(dict.fromkeys(part.grid.recipe.source for part in parts))
    if not all(same_map(sources[0], other) for other in sources[1:]):
        return None
    starts = {source: sum(s.count for s in sources[:n]) for n, source in enumerate(sources)}
    index = join([p.grid.in_source(x.device) + starts[p.grid.recipe.source] for p in parts], dim)

    def make() -> Linear:
        return sources[0].linear._replace(features=torch.cat([s.linear.features for s in sources]))

    roots = frozenset().union(*(s.roots for s in sources))
    whole = Source(sum(s.count for s in sources), make, recipe.source.origin, roots)
    recipe = replace(recipe, source=whole if len(sources) > 1 else recipe.source)
    return _chosen(x._replace(grid=x.grid._replace(recipe=recipe)), index)


def _per_class(x: Operand, value: Any) -> bool:
    """Whether it is one number, or one for each class."""
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    shape = (1,) * (x.like.dim() - value.dim()) + tuple(value.shape)
    fits = len(shape) == x.like.dim() and (value.device == x.device or not value.dim())
    return (
        fits
        and not value.is_complex()
        and all(n == 1 or (a, n) == (x.grid.axis, x.grid.recipe.width) for a, n in enumerate(shape))
    )


def _changed(
    x: Any,
    other: Any,
    change: Callable[[Linear], Linear],
    in_place: bool,
    origin: tuple[Any, ...],
    gain: float = 1.0,
    formula: Formula | None = None,
) -> Any:
    """`other` takes part in each class's logit alike in all rows. `origin` says how."""
    if not isinstance(x, Operand) or x.grid.recipe.normalized or not _per_class(x, other):
        return None
    recipe, learns = x.grid.recipe, torch.is_grad_enabled()

    def make() -> Linear:
        with torch.set_grad_enabled(learns):
            return change(x.linear())

    gain *= recipe.source.gain
    if not 1 / _MOST_FP16_GAIN <= gain <= _MOST_FP16_GAIN:
        return None
    origin = (*recipe.source.origin, *origin, learns, x.tracked)
    roots = recipe.source.roots if x.tracked else frozenset()
    recipe = replace(recipe, source=Source(recipe.source.count, make, origin, roots, gain, formula))
    if in_place:
        return Result(recipe, x.like)
    dtype = torch.result_type(x.like, other)
    return _laid_out(x, layout(x.like, dtype=dtype), recipe)


def _flat(value: Any) -> Any:
    return value.flatten() if isinstance(value, Tensor) and value.dim() else value


def _wide_bias(linear: Linear) -> Tensor:
    weight, wide = linear.weight, accumulation_dtype(linear.weight.dtype)
    return (
        weight.new_zeros(len(weight), dtype=wide) if linear.bias is None else linear.bias.to(wide)
    )


def _is_widened(x: Operand, dtype: torch.dtype) -> bool:
    return dtype.itemsize > x.grid.recipe.source.linear.weight.dtype.itemsize


def _add(sign: int, in_place: bool, x: Any, other: Any, alpha: Any = 1) -> Result | None:
    if sign == alpha == 1 and not in_place and isinstance(other, Operand):
        x, other = other, x
    # Only a model's own bias is small enough to be added in the head's precision.
    is_bias = isinstance(other, torch.nn.Parameter) or getattr(other, "requires_grad", False)
    if not (isinstance(x, Operand) and _per_class(x, other)):
        return None
    dtype = x.like.dtype if in_place else torch.result_type(x.like, other)
    if _is_widened(x, dtype) and not is_bias:
        return None

    def change(linear: Linear) -> Linear:
        bias = _wide_bias(linear).add(_flat(other), alpha=sign * alpha)
        # In fp16 a mask of -1e9 is -inf.
        return linear._replace(bias=bias.to(dtype).to(bias.dtype))

    return _changed(x, other, change, in_place, (torch.add, sign * alpha, other))


def _scale(apply: Any, in_place: bool, x: Any, other: Any) -> Result | None:
    if apply is torch.mul and not in_place and isinstance(other, Operand):
        x, other = other, x
    if not (isinstance(x, Operand) and _per_class(x, other)):
        return None
    if isinstance(other, Tensor) and other.numel() != 1:
        return None
    # OFA multiplies log-probabilities by a confidence, which is usually this.
    if isinstance(other, int | float) and other == 1 and not in_place:
        return _copy(x)
    gain = 1.0
    if x.grid.recipe.source.linear.weight.dtype == torch.float16:
        # A learned factor costs one wait for the device.
        size = abs(float(other.detach() if isinstance(other, Tensor) else other))
        gain = size if apply is torch.mul or not size else 1 / size

    def change(linear: Linear) -> Linear:
        features = apply(linear.features, _flat(other)).to(linear.features.dtype)
        bias = None if linear.bias is None else apply(_wide_bias(linear), _flat(other))
        return Linear(features, linear.weight, bias)

    # An expression at a temperature shares the logits that the cross-entropy has at none.
    whole = x.grid.recipe.part(range(x.grid.recipe.source.count), x.like.dtype, x.tracked)
    is_short = not isinstance(other, Tensor) and len(x.grid.recipe.source.origin) < 32
    formula = Formula(apply, whole, other) if is_short else None
    return _changed(x, other, change, in_place, (apply, other), gain, formula)


def _masked_fill(in_place: bool, x: Any, mask: Any, value: Any) -> Result | None:
    if not (isinstance(x, Operand) and isinstance(mask, Tensor)) or isinstance(value, Operand):
        return None
    # Where torch would refuse, it is to do so now.
    overflows = not isinstance(value, Tensor) and torch.finfo(x.like.dtype).max < abs(value) < inf
    fits = mask.dim() <= x.like.dim() and all(
        n in (1, m) for n, m in zip(mask.shape[::-1], x.like.shape[::-1], strict=False)
    )
    if overflows or not fits or mask.dtype != torch.bool:
        return None
    if _is_widened(x, x.like.dtype) and (isinstance(value, Tensor) or abs(value) < inf):
        return None
    # A mask that was expanded over the rows is still one of classes.
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]

    def change(linear: Linear) -> Linear:
        classes = mask.flatten()
        weight = linear.weight.masked_fill(classes[:, None], 0)
        return Linear(linear.features, weight, _wide_bias(linear).masked_fill(classes, value))

    # A mask has no gradient, so only its values count, and those show in the weight.
    return _changed(x, mask, change, in_place, (torch.masked_fill, value))


_CHANGES: dict[str, Any] = {
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "mul": partial(_scale, torch.mul),
    "div": partial(_scale, torch.div),
    "masked_fill": _masked_fill,
}
OF_ROWS = (aten.index.Tensor, aten.index_select.default)
"""These serve an expression too."""
RULES: dict[Any, Callable[..., Result | None]] = {
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten._log_softmax.default: _log_softmax,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.cat.default: partial(_join, torch.cat),
    aten.stack.default: partial(_join, torch.stack),
    **{
        getattr(getattr(aten, name + "_" * in_place), overload): partial(rule, in_place)
        for name, rule in _CHANGES.items()
        for in_place in (False, True)
        for overload in ("Tensor", "Scalar")
    },
}

"""The uses of logits that are answered without them.

Each has the signature of torch's function, with `Logits` for the tensor. It returns None where it
does not apply, and the logits are then built.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from .._cross_entropy import linear_cross_entropy
from .._ctc import linear_ctc_loss
from .._engine import accumulation_dtype
from .normalizer import Held
from .program import Formula, Part, Program
from .recipe import Grid, Source, applied, compared
from .reductions import can_pick, picked, reduced
from .tape import Tape

_EXTREMES = (torch.amax, torch.amin)


class Logits(NamedTuple):
    grid: Grid
    dtype: torch.dtype
    device: torch.device
    widens: Callable[[Any], torch.dtype]
    """The dtype that the caller's autocast gives a reduction such as `torch.sum`."""
    tape: Tape

    @property
    def source(self) -> Source:
        return self.grid.recipe.source

    @property
    def ndim(self) -> int:
        return len(self.grid.shape) + 1

    def is_axis(self, dim: Any) -> bool:
        (dim, *more) = dim if isinstance(dim, tuple | list) and dim else [dim]
        return (
            not more
            and isinstance(dim, int)
            and dim in (self.grid.axis, self.grid.axis - self.ndim)
        )

    def kept(self, values: Tensor, keepdim: bool) -> Tensor:
        return values.unsqueeze(self.grid.axis) if keepdim else values

    def hold(self, held: Held) -> None:
        self.tape.held[held] = self.source.roots

    def part(self, normalized: bool = False) -> Part:
        part = self.grid.part(self.dtype, True, self.device)
        if not normalized or self.grid.recipe.normalized:
            return part
        wide = accumulation_dtype(self.dtype)
        return applied(Formula(torch.log_softmax, part, -1, dtype=wide), self.grid.size, wide)

    def reduce(self, formula: Formula, values: Tensor | None = None) -> Tensor:
        values = reduced(formula, self.grid.size, self.hold, values)
        return values.view(self.grid.shape + values.shape[1:])

    def gathering(self, classes: Tensor, normalized: bool = False) -> Formula:
        index = Part(classes.reshape(self.grid.size, -1), range(self.grid.size), classes.dtype)
        return Formula(torch.gather, self.part(normalized), -1, index)

    def pick(self, classes: Tensor, normalized: bool) -> Tensor:
        """`[..., K]`."""
        flat, count = classes.reshape(self.grid.size, -1), classes.shape[-1]
        source, values = self.source, None
        if compared.data and source.is_compared:
            (values,) = self.exactly(self.gathering(classes, normalized))
            return self.reduce(self.gathering(classes, normalized), values)
        if source.is_linear and not source.is_kept and count <= source.most_picks:
            rows = self.grid.in_source(self.device).flatten()
            return source.pick(rows, flat, normalized).view(classes.shape)
        if can_pick(part := self.part(normalized), count):
            if not any(x.is_kept or x.will_be_kept for x in source.with_operands()):
                rows = torch.arange(len(flat), device=self.device)
                return picked(part, rows, flat).view(classes.shape)
            # To the last bit, since a rank compares them with the rest of their row.
            (values,) = self.exactly(self.gathering(classes, normalized))
        return self.reduce(self.gathering(classes, normalized), values)

    def exactly(self, formula: Formula) -> list[Tensor]:
        with torch.no_grad():
            return Program([formula], self.grid.size, exact=True).evaluate()

    def total(self, normalized: bool) -> Tensor:
        """Over the classes, in at least fp32."""
        if not self.source.is_linear:
            wide = accumulation_dtype(self.dtype)
            return self.reduce(Formula(torch.sum, self.part(normalized), -1, dtype=wide))
        linear, normalizer = self.source.linear, self.source.normalizer
        shift = -normalizer.log_sum if normalized else normalizer.maximum
        total = normalizer.total.add(shift, alpha=len(linear.weight))
        if (rest := linear.rest_of_bias) is not None:
            total = total + rest.sum()
        return self.grid.select(total)


def is_index(index: Any, shape: Any, x: Logits) -> bool:
    plain = type(index) is Tensor and index.dtype == torch.long and index.shape == shape
    return plain and index.device == x.device


def _gather(x: Logits, dim: int, index: Tensor) -> Tensor | None:
    if not x.is_axis(dim) or index.dim() != x.ndim or not index.numel():
        return None
    classes = index.movedim(dim, -1)
    if not is_index(classes, (*x.grid.shape, classes.shape[-1]), x):
        return None
    return x.pick(classes, x.grid.recipe.normalized).movedim(-1, dim).to(x.dtype)


def _of_each_row(function: Any, x: Logits) -> Tensor:
    normalized, is_real = x.grid.recipe.normalized, x.dtype.is_floating_point
    if function in (torch.sum, torch.mean) and is_real:
        total = x.total(normalized)
        return total / x.grid.recipe.width if function is torch.mean else total
    if function is torch.logsumexp and x.source.is_linear and not normalized:
        return x.grid.select(x.source.normalizer.maximum + x.source.normalizer.log_sum)
    return x.reduce(Formula(function, x.part(), -1, exact=function in _EXTREMES))


def _fold(
    function: Any, x: Logits, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """A reduction that can take the classes first, and any other axes after them."""
    axes = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    if (dim is not None and not any(map(x.is_axis, axes))) or (dim is None and keepdim):
        return None
    # A tie would share its gradient otherwise.
    if function in _EXTREMES and len(axes) != 1 and torch.is_grad_enabled():
        return None
    if dtype and not (dtype.is_floating_point and x.dtype.is_floating_point):
        return None
    values = _of_each_row(function, x)
    if len(axes) == 1:
        values = x.kept(values, keepdim)
    else:
        values = function(x.kept(values, True), axes or list(range(x.ndim)), keepdim)
    if not x.dtype.is_floating_point:
        return values
    return values.to(dtype or x.widens(lambda small: function(small, 0)))


def _ranked(function: Any, x: Logits, *args: Any) -> tuple[Tensor, Tensor]:
    """The values and the classes. The gradient goes to those very classes, whatever the ties."""
    values, classes = x.exactly(Formula(function, x.part(), *args))
    values = x.reduce(x.gathering(classes), values.view(x.grid.size, -1))
    return values, classes.view(values.shape)


def _extreme(name: str, x: Logits, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _fold(getattr(torch, f"a{name}"), x, None, keepdim)
    if not x.is_axis(dim):
        return None
    if name == "max" and x.source.is_linear:
        classes = x.grid.select(x.source.normalizer.argmax)[..., None]
        found = x.pick(classes, x.grid.recipe.normalized).to(x.dtype), classes
    else:
        found = _ranked(getattr(torch, name), x, -1)
    return getattr(torch.return_types, name)([x.kept(y.squeeze(-1), keepdim) for y in found])


def _place_of_extreme(name: str, x: Logits, dim: Any = None, keepdim: bool = False) -> Any:
    if not x.is_axis(dim):
        return None
    if name == "argmax" and x.source.is_linear:
        return x.kept(x.grid.select(x.source.normalizer.argmax), keepdim)
    return x.kept(x.reduce(Formula(getattr(torch, name), x.part(), -1, exact=True)), keepdim)


def _topk(x: Logits, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not (x.is_axis(dim) and k):
        return None
    values, classes = _ranked(torch.topk, x, k, -1, largest, sorted)
    return torch.return_types.topk((values.movedim(-1, dim), classes.movedim(-1, dim)))


def _matmul(x: Logits, other: Tensor) -> Tensor | None:
    """A weighted sum over the classes, as smoothing towards their frequencies takes."""
    if not x.source.is_linear:
        return None
    (features, weight, bias), dtype = x.source.linear, x.widens(lambda small: small @ small)
    fits = type(other) is Tensor and other.shape in ((len(weight),), (len(weight), 1))
    if not (fits and x.is_axis(-1) and other.dtype == x.dtype) or other.requires_grad:
        return None
    wide = accumulation_dtype(weight.dtype)
    shares = other.flatten().to(wide)
    total = features.to(wide) @ (shares @ weight.to(wide))
    total = total if bias is None else total + bias.to(wide) @ shares
    if x.grid.recipe.normalized:
        total = total - shares.sum() * (x.source.normalizer.maximum + x.source.normalizer.log_sum)
    return x.kept(x.grid.select(total), other.dim() == 2).to(dtype)


def _loss(
    x: Logits,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    normalized: bool,
) -> Tensor | None:
    fits = x.grid.axis == min(1, x.ndim - 1) and is_index(target, x.grid.shape, x)
    fits = fits and x.dtype.is_floating_point
    if not fits or reduction not in ("none", "mean", "sum") or (smoothing and weight is not None):
        return None
    dtype = x.widens(lambda small: F.nll_loss(small, target.new_zeros(())))
    live = target != ignore_index
    shares = live if weight is None else weight[target.where(live, 0)] * live
    # The engine saves a product by knowing the gradient early, but would wait for a device.
    if normalized and reduction != "none" and target.is_cpu and x.source.is_alone:
        features, matrix, bias = x.grid.linear()
        losses = linear_cross_entropy(
            features,
            matrix,
            target,
            bias=bias,
            label_smoothing=smoothing,
            ignore_index=ignore_index,
            position_weight=None if weight is None else shares,
            reduction="sum",
        ).loss
    else:
        losses = -x.pick(target.where(live, 0)[..., None], normalized).squeeze(-1)
        if smoothing:
            losses = (1 - smoothing) * losses - smoothing / x.grid.recipe.width * x.total(True)
        losses = (losses if weight is None else losses * shares).where(live, 0)
    losses = losses if reduction == "none" else losses.sum()
    return (losses / shares.sum() if reduction == "mean" else losses).to(dtype)


def _cross_entropy(
    x: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    normalized: bool = True,
) -> Tensor | None:
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    if not 0 <= label_smoothing < 1 or (weight is not None and weight.requires_grad):
        return None
    return _loss(x, target, weight, ignore_index, reduction, label_smoothing, normalized)


def _nll_loss(x: Logits, *args: Any, **options: Any) -> Tensor | None:
    return _cross_entropy(x, *args, **options, normalized=x.grid.recipe.normalized)


def _ctc_loss(
    x: Logits,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor | None:
    if not x.grid.recipe.normalized or (x.ndim, x.grid.axis) != (3, 2):
        return None
    frames, sizes = (torch.as_tensor(n).cpu().long() for n in (input_lengths, target_lengths))
    labels = targets.cpu().long()
    if labels.dim() == 1:
        if len(labels) != sizes.sum():
            return None
        labels = torch.nn.utils.rnn.pad_sequence(list(labels.split(sizes.tolist())), True)
    features, weight, bias = x.grid.linear()
    result = linear_ctc_loss(
        features.transpose(0, 1),
        weight,
        labels,
        frames,
        sizes,
        bias=bias,
        blank=blank,
        reduction=reduction,
        zero_infinity=zero_infinity,
    )
    return result.loss.to(
        x.widens(lambda small: F.nll_loss(small, small.new_zeros((), dtype=torch.long)))
    )


_FOLDS = ("sum", "mean", "logsumexp", "amax", "amin", "any", "all")
_METHODS: dict[str, Any] = {
    "gather": _gather,
    "matmul": _matmul,
    "topk": _topk,
    **{x: partial(_fold, getattr(torch, x)) for x in _FOLDS},
    **{x: partial(_extreme, x) for x in ("max", "min")},
    **{x: partial(_place_of_extreme, x) for x in ("argmax", "argmin")},
}
LINEAR = (_gather, _METHODS["sum"], _METHODS["mean"], _matmul, _nll_loss)
"""The uses whose gradient does not depend on the logits' values."""
USES: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): use for name, use in _METHODS.items() for owner in (torch, Tensor)},
    torch.special.logsumexp: _METHODS["logsumexp"],
    Tensor.__matmul__: _matmul,
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
    F.ctc_loss: _ctc_loss,
}

"""The uses of logits that are answered without them.

Each has the signature of torch's function, with `Logits` for the tensor. It returns None where it
does not apply, and the logits are then built.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from .._cross_entropy import linear_cross_entropy
from .._ctc import linear_ctc_loss
from .._engine import accumulation_dtype
from .recipe import Grid, Source
from .tape import Tape


class Logits(NamedTuple):
    grid: Grid
    dtype: torch.dtype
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

    def pick(self, classes: Tensor, normalized: bool) -> Tensor:
        """`[..., K]`, in at least fp32."""
        features, weight, bias = self.source.linear
        wide, shape = accumulation_dtype(weight.dtype), classes.shape
        rows = self.grid.in_source(weight.device)[..., None].expand(shape).flatten()
        classes, normalizer = classes.flatten(), self.source.normalizer
        with torch.no_grad():
            chosen = weight.index_select(0, classes).view(*shape, weight.shape[1]).to(wide)
            logits = chosen.mul_(self.grid.select(features)[..., None, :]).sum(-1).flatten()
            logits = logits if bias is None else logits.add_(bias[classes])
        logits = normalizer.pick(rows, classes, logits)
        if normalized:
            logits = logits - normalizer.maximum[rows] - normalizer.log_sum.index_select(0, rows)
        return logits.view(shape)

    def total(self, normalized: bool) -> Tensor:
        """Over the classes, in at least fp32."""
        linear, normalizer = self.source.linear, self.source.normalizer
        shift = -normalizer.log_sum if normalized else normalizer.maximum
        total = normalizer.total.add(shift, alpha=len(linear.weight))
        if (rounded := linear.rounded_bias) is not linear.bias:
            total = total + (linear.bias - rounded).nan_to_num().sum().detach()  # type: ignore[operator]
        return self.grid.select(total)


def is_index(index: Any, shape: Any, x: Logits) -> bool:
    plain = type(index) is Tensor and index.dtype == torch.long and index.shape == shape
    return plain and index.device == x.source.linear.weight.device


def _gather(x: Logits, dim: int, index: Tensor) -> Tensor | None:
    if not x.is_axis(dim) or index.dim() != x.ndim:
        return None
    classes, (width, size) = index.movedim(dim, -1), x.source.linear.weight.shape
    # Many rows of the weight for each position would take more room than its logits.
    few = classes.shape[-1] <= max(1, width // size // 2)
    if not (few and is_index(classes, (*x.grid.shape, classes.shape[-1]), x)):
        return None
    return x.pick(classes, x.grid.recipe.normalized).movedim(-1, dim).to(x.dtype)


def _reduction(function: Any) -> Callable[..., Tensor | None]:
    def reduce(x: Logits, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if not (x.is_axis(dim) or (dim is None and not keepdim)):
            return None
        total = x.total(x.grid.recipe.normalized)
        total = total / x.grid.recipe.width if function is torch.mean else total
        total = function(total) if dim is None else x.kept(total, keepdim)
        return total.to(dtype or x.widens(function))

    return reduce


def _logsumexp(x: Logits, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not x.is_axis(dim) or x.grid.recipe.normalized:
        return None
    normalizer = x.source.normalizer
    values = x.grid.select(normalizer.maximum + normalizer.log_sum)
    return x.kept(values, keepdim).to(x.widens(lambda small: small.logsumexp(0)))


def _matmul(x: Logits, other: Tensor) -> Tensor | None:
    """A weighted sum over the classes, as smoothing towards their frequencies takes."""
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


def _argmax(x: Logits, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    return x.kept(x.grid.select(x.source.normalizer.argmax), keepdim) if x.is_axis(dim) else None


def _max(x: Logits, dim: Any = None, keepdim: bool = False) -> Any:
    if (classes := _argmax(x, dim)) is None:
        return None
    values = x.pick(classes[..., None], x.grid.recipe.normalized).squeeze(-1).to(x.dtype)
    return torch.return_types.max((x.kept(values, keepdim), x.kept(classes, keepdim)))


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
    if not fits or reduction not in ("none", "mean", "sum") or (smoothing and weight is not None):
        return None
    dtype = x.widens(lambda small: F.nll_loss(small, target.new_zeros(())))
    live = target != ignore_index
    shares = live if weight is None else weight[target.where(live, 0)] * live
    # The engine saves a product by knowing the gradient early, but would wait for a device.
    if normalized and reduction != "none" and target.is_cpu and not x.source.is_measured:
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


_METHODS: dict[str, Any] = {
    "gather": _gather,
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "logsumexp": _logsumexp,
    "matmul": _matmul,
    "argmax": _argmax,
    "max": _max,
}
LINEAR = (_gather, _METHODS["sum"], _METHODS["mean"], _matmul, _nll_loss)
"""The uses whose gradient does not depend on the logits' values."""
USES: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): use for name, use in _METHODS.items() for owner in (torch, Tensor)},
    Tensor.__matmul__: _matmul,
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
    F.ctc_loss: _ctc_loss,
}

"""From a head and its targets to a reduced loss: what all token-level losses share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ._backends import BACKENDS, on_backend
from ._checks import check_choice, check_classes, check_head, check_range, check_target
from ._dtensor import local, localise
from ._head import Head
from ._objective import Objective
from ._shard import VocabShard, check_shards
from ._softmax import Targets
from ._tiles import tiled_loss

SMOOTH_OVER = ("all", "others")
REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True)
class LossOutput:
    """A loss, and detached sums over the positions that were not ignored.

    Attributes:
        loss: differentiable and reduced as asked; fp32 for half-precision input.
        nll: the unsmoothed negative log-likelihood, in nats.
        correct: how many positions have the target as argmax (the lowest index wins a tie).
        count: how many positions there are.
    """

    loss: Tensor
    nll: Tensor
    correct: Tensor
    count: Tensor


@dataclass(frozen=True)
class TwoViewOutput(LossOutput):
    """A `LossOutput` with `kl`, the detached and unweighted sum of the divergence, in nats."""

    kl: Tensor


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `linear_cross_entropy`, checked."""

    label_smoothing: float = 0.0
    smooth_over: str = "all"
    z_loss: float = 0.0
    ignore_index: int = -100
    reduction: str = "mean"
    shard: VocabShard | None = None
    backend: str = "auto"
    tile_rows: int | None = None

    def __post_init__(self) -> None:
        check_range("label_smoothing", self.label_smoothing, 0, 1)
        check_choice("smooth_over", self.smooth_over, SMOOTH_OVER)
        check_range("z_loss", self.z_loss)
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("backend", self.backend, BACKENDS)
        if self.tile_rows is not None:
            check_range("tile_rows", self.tile_rows, 1)

    def target_weights(self, vocab_size: int) -> tuple[float, float]:
        """The smoothed probability of the target, and of each other class."""
        smoothing = self.label_smoothing
        if not smoothing:
            return 1.0, 0.0
        if self.smooth_over == "all":
            return 1 - smoothing + smoothing / vocab_size, smoothing / vocab_size
        if vocab_size < 2:
            raise ValueError('smooth_over="others" needs at least two classes, got 1')
        return 1 - smoothing, smoothing / (vocab_size - 1)


def _check(head: Head, names: Sequence[str], target: Tensor, shard: VocabShard | None) -> None:
    try:
        check_head(head, names)
        check_target(target, head.views[0], names[0])
    except ValueError as problem:
        if shard is not None:
            check_shards(shard, 0, target, problem)
        raise
    if shard is not None:
        check_shards(shard, head.width, target, None)


def token_loss(
    make_objective: Callable[[Targets], Objective],
    head: Head,
    names: Sequence[str],
    target: Tensor,
    options: Options,
    *,
    visit_ignored: bool = False,
    frozen: Head | None = None,
) -> dict[str, Tensor]:
    """Return the fields of a `LossOutput`, with the sums of whatever else the objective reports.

    Ignored positions are dropped before the projection, unless `visit_ignored` is set.
    """
    (head, shard), target = localise(head, options.shard), local(target)
    _check(head, names, target, shard)
    whole = shard or VocabShard(0, head.width, head.width)
    classes = target.flatten().long()
    check_classes(classes, whole.vocab_size, options.ignore_index)
    live = classes != options.ignore_index
    index = (torch.ones_like(live) if visit_ignored else live).nonzero().flatten()
    on, off = options.target_weights(whole.vocab_size)
    classes = classes.masked_fill(~live, -1)[index]
    objective = make_objective(Targets(classes, on, off, options.z_loss, whole.start, whole.stop))
    loss, report = tiled_loss(
        on_backend(objective, options.backend, target.device, head.logit_dtype()),
        head,
        index,
        summed=options.reduction != "none",
        tile_rows=options.tile_rows,
        shard=shard,
        frozen=frozen,
    )
    count = live.sum()
    if options.reduction == "mean":
        loss = loss / count.clamp(min=1)
    elif options.reduction == "none":
        loss = loss.new_zeros(len(live)).index_copy(0, index, loss).view(target.shape)
    return {"loss": loss, "count": count, **{name: rows.sum() for name, rows in report.items()}}

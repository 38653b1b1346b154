"""From a head and its targets to a reduced loss: what all token-level losses share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from .._parallel import VocabShard, check_shards, local, shard_of
from .autograd import not_compiled, tiled_loss
from .backends import BACKENDS
from .checks import check_choice, check_head, check_range, check_target
from .head import Head
from .objective import Objective
from .targets import Targets, find_positions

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


def localise(head: Head, shard: VocabShard | None) -> tuple[Head, VocabShard | None]:
    """Replace DTensors by their local slices, and find the shard that they imply."""
    if head.weight is None:
        shard = shard_of(head.views[0], "logits", shard)
    else:
        shard = shard_of(head.weight, "weight", shard)
    return Head.from_tensors([local(part) for part in head.tensors]), shard


def _checked_target(
    head: Head, names: Sequence[str], target: Tensor, shard: VocabShard | None
) -> Tensor:
    try:
        check_head(head, names)
        check_target(target, head.views[0], names[0])
    except ValueError as problem:
        if shard is not None:
            check_shards(shard, 0, target, problem)
        raise
    return target if shard is None else check_shards(shard, head.width, target, None)


@not_compiled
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
    checked = _checked_target(head, names, target, shard)
    vocab_size = head.width if shard is None else shard.vocab_size
    index, classes, count = find_positions(
        checked, vocab_size, options.ignore_index, visit_ignored, target.device
    )
    targets = Targets(
        classes,
        head.width,
        *options.target_weights(vocab_size),
        z_loss=options.z_loss,
        start=0 if shard is None else shard.start,
        sharded=shard is not None,
        some_ignored=count < len(index),
    )
    loss, report = tiled_loss(
        make_objective(targets),
        head,
        index,
        summed=options.reduction != "none",
        backend=options.backend,
        tile_rows=options.tile_rows,
        shard=shard,
        frozen=frozen,
    )
    if options.reduction == "mean":
        loss = loss / max(count, 1)
    elif options.reduction == "none":
        loss = loss.new_zeros(target.numel()).index_copy(0, index, loss).view(target.shape)
    sums = {name: rows.sum() for name, rows in report.items()}
    return {"loss": loss, "count": index.new_full((), count), **sums}

"""The checked options of a loss per position, and the positions that it visits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._host import to_device
from .._parallel import VocabShard, check_shards, local, shard_of
from .backends import BACKENDS
from .checks import check_choice, check_projection, check_range, check_target, checked_weights
from .projection import Projection
from .rows import RowFunction, RowLoss
from .targets import Targets, find_positions

SMOOTH_OVER = ("all", "others")
REDUCTIONS = ("mean", "sum", "none")


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `linear_objective`, checked."""

    label_smoothing: float = 0.0
    smooth_over: str = "all"
    z_loss: float = 0.0
    ignore_index: int = -100
    reduction: str = "mean"
    shard: VocabShard | None = None
    backend: str = "auto"
    tile_rows: int | None = None
    position_weight: Tensor | None = None
    token_loss: RowFunction | None = None
    row_losses: Sequence[RowLoss] = ()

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


def localise(
    projection: Projection, shard: VocabShard | None
) -> tuple[Projection, VocabShard | None]:
    """Replace DTensors by their local slices, and find the shard that they imply."""
    if projection.weight is None:
        shard = shard_of(projection.views[0], "logits", shard)
    else:
        shard = shard_of(projection.weight, "weight", shard)
    return Projection.from_tensors([local(part) for part in projection.tensors]), shard


@dataclass(frozen=True)
class Positions:
    """Of the positions in `shape`, those that a loss visits, and how many are not ignored."""

    shape: torch.Size
    index: Tensor
    count: int
    targets: Targets
    shard: VocabShard | None
    weights: Tensor | None

    def spread(self, values: Tensor) -> Tensor:
        """From one value per visited position to `shape`, with 0 at the others."""
        everywhere = values.new_zeros(self.shape.numel()).index_copy(0, self.index, values)
        return everywhere.view(self.shape)


def locate(
    projection: Projection,
    names: Sequence[str],
    target: Tensor | None,
    options: Options,
    visit_ignored: bool = False,
) -> tuple[Projection, Positions]:
    """Check the arguments, and drop the ignored positions unless `visit_ignored` is set.

    `names` are what the caller calls the views. With no `target` every position counts.
    """
    projection, shard = localise(projection, options.shard)
    target = local(target)
    if shard is not None and target is not None:
        target = to_device(target, projection.views[0].device)  # for the collective
    try:
        check_projection(projection, names)
        if target is not None:
            check_target(target, projection.views[0], names[0])
    except ValueError as problem:
        if shard is not None and target is not None:
            check_shards(shard, 0, target, problem)
        raise
    if shard is not None and target is not None:
        target = check_shards(shard, projection.width, target, None)
    shape, device = projection.views[0].shape[:-1], projection.views[0].device
    vocab_size = projection.width if shard is None else shard.vocab_size
    if target is None:
        index = torch.arange(count := shape.numel(), device=device)
        classes = torch.zeros_like(index)
    else:
        index, classes, count = find_positions(
            target, vocab_size, options.ignore_index, visit_ignored, device
        )
    targets = Targets(
        classes,
        projection.width,
        *options.target_weights(vocab_size),
        z_loss=options.z_loss,
        start=0 if shard is None else shard.start,
        sharded=shard is not None,
        some_ignored=count < len(index),
    )
    given = local(options.position_weight)
    weights = checked_weights("position_weight", given, shape, projection.views[0])
    weights = None if weights is None else weights.flatten()[index]
    return projection, Positions(shape, index, count, targets, shard, weights)

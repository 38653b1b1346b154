"""The tile loop as one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._parallel import VocabShard, all_reduce, gather_statistics
from .compiler import not_compiled
from .objective import Objective, Stats
from .projection import Projection, autocast_dtype
from .tiles import TileJob, Tiles


def without_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def is_last_backward(ctx: Any) -> bool:
    """Whether the graph is not retained. Ask when the node's saved tensors have been read."""
    if keeps_graph := getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None):
        return not keeps_graph()
    # torch 2.4 tells only by freeing them.
    ctx.maybe_clear_saved_tensors()
    try:
        _ = ctx._raw_saved_tensors
    except RuntimeError:
        return True
    return False


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to its sources. `once_differentiable` would let it pass as a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError(
            "fairseq-ext's losses have no second derivative; for a gradient penalty or a "
            "Hessian-vector product, compute that term with torch's own loss functions"
        )


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: TileJob, report: Stats, *tensors: Tensor | None) -> Tensor:
        wanted = ctx.needs_input_grad[2:]
        training = job.differentiable and any(wanted)
        ctx.job, ctx.gradients, ctx.tiles = job, None, None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        with without_autocast(job.index.device):
            tiles = Tiles(job, Projection.from_tensors(tensors))
            ctx.scale = tiles.forward_scale() if training else None
            if ctx.scale is not None:
                stats, ctx.gradients = tiles.differentiate(wanted, None, ctx.scale)
            else:
                stats, ctx.tiles = tiles.measure(), tiles if training else None
            if job.shard is not None:
                shards = gather_statistics(job.objective.for_merge(stats), job.shard)
                merged = job.objective.merge(shards)
                stats = {name: value.to(stats[name].dtype) for name, value in merged.items()}
            ctx.stats = stats
            report.update(job.objective.evaluate(stats))
        losses = report.pop("loss")
        losses = losses if job.weights is None else losses * job.weights
        return losses.sum() if job.summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad[2:])
        if upstream is not None:
            tensors = ctx.saved_tensors
            with torch.no_grad(), without_autocast(upstream.device):
                gradients = _gradients(ctx, Projection.from_tensors(tensors), upstream)
            if torch.is_grad_enabled():
                tie = _NoSecondDerivative.apply
                gradients = [x if x is None else tie(x, upstream, *tensors) for x in gradients]
        # A loss that is logged with its graph keeps this node for the rest of the run.
        if is_last_backward(ctx):
            ctx.job = ctx.stats = ctx.tiles = ctx.gradients = ctx.scale = None
        return (None, None, *gradients)


@not_compiled
def _gradients(ctx: Any, projection: Projection, upstream: Tensor) -> list[Tensor | None]:
    job: TileJob = ctx.job
    wanted = ctx.needs_input_grad[2:]
    # What the forward pass left is used up here. A second backward pass makes it again.
    tiles, gradients, ctx.tiles, ctx.gradients = ctx.tiles, ctx.gradients, None, None
    if ctx.scale is not None:
        gradients = gradients or Tiles(job, projection).differentiate(wanted, None, ctx.scale)[1]
        factor = upstream / ctx.scale
        return [_scaled(*pair, factor) for pair in zip(gradients, projection.tensors, strict=True)]
    _, gradients = (tiles or Tiles(job, projection)).differentiate(wanted, ctx.stats, upstream)
    if job.shard is not None and projection.weight is not None:
        for view, part in enumerate(gradients[: len(projection.views)]):
            gradients[view] = None if part is None else all_reduce(part, [job.shard.group])
    return gradients


def _scaled(gradient: Tensor | None, source: Tensor | None, factor: Tensor) -> Tensor | None:
    """In one pass, and rounded once. What does not fit fp16 becomes inf, as the trainer expects."""
    if gradient is None or source is None:
        return None
    out = gradient if gradient.dtype == source.dtype else source.new_empty(source.shape)
    return torch.mul(gradient, factor, out=out)


def tiled_loss(
    objective: Objective,
    projection: Projection,
    index: Tensor,
    *,
    summed: bool,
    backend: str = "auto",
    tile_rows: int | None = None,
    shard: VocabShard | None = None,
    teachers: Sequence[Projection] = (),
    weights: Tensor | None = None,
) -> tuple[Tensor, Stats]:
    """Apply `objective` to the positions of `projection` that `index` lists; the rest cost nothing.

    The logits of `teachers` follow those of the views in each tile, and get no gradient. Nor do
    `weights`, a factor of the loss for each index.

    Returns:
        The loss, summed or one value per index, and the objective's other per-row values.
    """
    job = TileJob(
        objective=objective,
        index=index,
        summed=summed,
        dtype=projection.logit_dtype(),
        differentiable=torch.is_grad_enabled(),
        backend=backend,
        tile_rows=tile_rows,
        shard=shard,
        teachers=[teacher.flattened() for teacher in teachers],
        weights=weights,
    )
    report: Stats = {}
    loss = _TiledLoss.apply(job, report, *projection.flattened().tensors)
    return loss, report

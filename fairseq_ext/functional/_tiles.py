"""The tile loop that every loss shares: project, measure, differentiate, project back.

A summed loss makes its gradients during the forward pass, for three matrix products. Otherwise
the forward pass keeps a few numbers per row and the backward pass projects again, for four.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._collectives import all_reduce
from ._head import Head, Projector
from ._objective import Objective, Stats, accumulation_dtype, join_rows, select_rows, spans
from ._shard import VocabShard, gather_statistics

# (logits per tile, fewest rows, most rows). Short tiles starve the matrix products, and past the
# upper bound they get no faster.
_CPU_TILE = (2**24, 128, 512)
_GPU_TILE = (2**28, 256, 2048)


def default_tile_rows(logits_per_row: int, device: torch.device) -> int:
    budget, fewest, most = _CPU_TILE if device.type == "cpu" else _GPU_TILE
    return min(most, max(fewest, budget // max(1, logits_per_row) // 64 * 64))


@dataclass
class _Plan:
    objective: Objective
    index: Tensor
    summed: bool
    dtype: torch.dtype
    differentiable: bool
    tile_rows: int | None
    shard: VocabShard | None
    frozen: Head | None

    @property
    def gradients_in_forward(self) -> bool:
        # A shard lacks the normaliser until every tile is done. fp16 gradients underflow unless
        # the loss scale is applied first, and only the backward pass knows it.
        return self.summed and self.shard is None and self.dtype != torch.float16

    def sweep(
        self,
        head: Head,
        wanted: Sequence[bool] = (),
        known: Stats | None = None,
        upstream: Tensor | None = None,
    ) -> tuple[Stats, list[Tensor | None]]:
        projector = Projector(head, self.dtype, wanted)
        frozen = None if self.frozen is None else Projector(self.frozen, self.dtype)
        own = len(head.views)
        views = own + (0 if self.frozen is None else len(self.frozen.views))
        count, device = len(self.index), self.index.device
        # Sized by the whole vocabulary, so that a shard's tile shrinks with its weight.
        vocab_size = head.width if self.shard is None else self.shard.vocab_size
        step = self.tile_rows or default_tile_rows(views * vocab_size, device)
        buffer = torch.empty(views * min(step, count) * head.width, dtype=self.dtype, device=device)
        parts = []
        with torch.autocast(device.type, enabled=False):
            for rows in spans(count, step):
                index = self.index[rows]
                shape = torch.Size((views, len(index), head.width))
                tile = buffer[: shape.numel()].view(shape)
                projector.project(tile[:own], index)
                if frozen is not None:
                    frozen.project(tile[own:], index)
                row_upstream = None if upstream is None else upstream[rows]
                parts.append(
                    self.objective.process_tile(tile, rows, select_rows(known, rows), row_upstream)
                )
                if upstream is not None:
                    projector.backpropagate(tile[:own], index)
        return join_rows(parts), projector.gradients

    def sweep_with_gradients(
        self, head: Head, wanted: Sequence[bool]
    ) -> tuple[Stats, list[Tensor | None]]:
        ones = torch.ones_like(self.index, dtype=accumulation_dtype(self.dtype))
        return self.sweep(head, wanted, upstream=ones)


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, report: Stats, *tensors: Tensor | None) -> Tensor:
        head = Head.from_tensors(tensors)
        wanted = ctx.needs_input_grad[2:]
        ctx.gradients = None
        if plan.differentiable and any(wanted) and plan.gradients_in_forward:
            stats, ctx.gradients = plan.sweep_with_gradients(head, wanted)
        else:
            stats, _ = plan.sweep(head)
        if plan.shard is not None:
            shards = gather_statistics(plan.objective.for_merge(stats), plan.shard)
            merged = plan.objective.merge(shards)
            stats = {name: value.to(stats[name].dtype) for name, value in merged.items()}
        ctx.plan, ctx.stats = plan, stats
        ctx.save_for_backward(*tensors)
        report.update(plan.objective.evaluate(stats))
        losses = report.pop("loss")
        return losses.sum() if plan.summed else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        wanted = ctx.needs_input_grad[2:]
        if plan.gradients_in_forward:
            # Handing the gradients over saves a copy; a second backward pass makes them again.
            gradients, ctx.gradients = ctx.gradients, None
            if gradients is None:
                _, gradients = plan.sweep_with_gradients(
                    Head.from_tensors(ctx.saved_tensors), wanted
                )
            return (None, None, *(None if g is None else g.mul_(upstream) for g in gradients))
        head = Head.from_tensors(ctx.saved_tensors)
        per_row = upstream.expand(len(plan.index)).contiguous()
        _, gradients = plan.sweep(head, wanted, ctx.stats, per_row)
        if plan.shard is not None and head.weight is not None:
            for view, part in enumerate(gradients[: len(head.views)]):
                gradients[view] = None if part is None else all_reduce(part, [plan.shard.group])
        return (None, None, *gradients)


def tiled_loss(
    objective: Objective,
    head: Head,
    index: Tensor,
    *,
    summed: bool,
    tile_rows: int | None = None,
    shard: VocabShard | None = None,
    frozen: Head | None = None,
) -> tuple[Tensor, Stats]:
    """Apply `objective` to the positions of `head` that `index` lists; the rest cost nothing.

    `frozen` adds views that get no gradient, such as a teacher's.

    Returns:
        The loss, summed or one value per index, and the objective's other per-row values.
    """
    plan = _Plan(
        objective=objective,
        index=index,
        summed=summed,
        dtype=head.logit_dtype(),
        differentiable=torch.is_grad_enabled(),
        tile_rows=tile_rows,
        shard=shard,
        frozen=None if frozen is None else frozen.flattened(),
    )
    report: Stats = {}
    loss = _TiledLoss.apply(plan, report, *head.flattened().tensors)
    return loss, report

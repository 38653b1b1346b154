"""One pass over the tiles for each row's maximum and log-normaliser, and one back."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._engine import (
    Projection,
    SoftmaxObjective,
    Stats,
    Targets,
    TileJob,
    Tiles,
    select_rows,
    without_autocast,
)


class Inbox:
    """What the uses of some logits leave for them in one backward pass."""

    def __init__(self) -> None:
        self.picks: list[_Picks] = []
        self.reductions: list[Any] = []
        self.gradient: Tensor | None = None
        """That of the reductions, once they have been differentiated."""


class Held:
    """What a node keeps for the backward pass. `Tape.release_after` empties it."""

    tiles: Tiles | None = None

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def check(self) -> None:
        if not vars(self).keys() - {"tiles"}:
            raise RuntimeError(
                "Trying to backward through the graph a second time; give the first backward "
                "pass retain_graph=True"
            )

    def inbox(self) -> Inbox:
        """For each pass, since one that asks for some gradients alone may never empty it."""
        self.check()
        if (task := torch._C._current_graph_task_id()) not in self.inboxes:
            self.inboxes[task] = Inbox()
            discard = partial(self.inboxes.pop, task, None)
            torch.autograd.Variable._execution_engine.queue_callback(discard)
        return self.inboxes[task]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class _Picks(NamedTuple):
    """The gradients of single logits. Each field has an entry for each."""

    rows: Tensor
    classes: Tensor
    gradients: Tensor


class _SoftmaxAndPicks(SoftmaxObjective):
    """Cross-entropy's gradient for the `targets`, with that of the `picks` and `others` added."""

    picks: _Picks | None = None
    others: Tensor | None = None

    def _add_picks(self, tile: Tensor, rows: slice) -> None:
        if self.others is not None:
            tile[0, :, : self.targets.width] += self.others[rows]
            # The first rows come last, and the products then have its room.
            self.others = self.others if rows.start else None
        if self.picks is not None and tile.numel():
            (_, height, columns), own = tile.shape, self.picks.rows - rows.start
            gradients = self.picks.gradients.where((own >= 0) & (own < height), 0)
            places = own.clamp_(0, height - 1).mul_(columns).add_(self.picks.classes)
            tile.view(-1).scatter_add_(0, places, gradients.to(tile.dtype))

    def process_in_blocks(self, tile: Tensor, rows: slice, *given: Any) -> Stats:
        stats = super().process_in_blocks(tile, rows, *given)
        self._add_picks(tile, rows)
        return stats

    def launch(self, tile: Tensor, rows: slice, *given: Any) -> Stats:
        stats = super().launch(tile, rows, *given)
        self._add_picks(tile, rows)
        return stats


def _tiles(objective: Any, projection: Projection, index: Tensor, whole: bool = False) -> Tiles:
    dtype, rows = projection.logit_dtype(), len(index) if whole else None
    return Tiles(TileJob(objective, index, dtype=dtype, summed=False, tile_rows=rows), projection)


def project_back(gradient: Tensor, features: Any, weight: Any, wanted: Any) -> list[Any]:
    """From the logits' gradient to those of the features, the weight and the bias."""
    with without_autocast(gradient.device):
        return [
            gradient.mm(weight) if wanted[0] else None,
            gradient.T.mm(features) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        ]


def _with_the_likeliest(first: _Picks, picks: list[_Picks]) -> _Picks:
    """p - 1 cancels for a row's likeliest class alone, so its parts are added before rounding."""
    likeliest, own, others = first.classes, first.gradients.clone(), []
    for rows, classes, gradients in picks:
        is_likeliest = classes == likeliest[rows]
        own.index_add_(0, rows, gradients.where(is_likeliest, 0))
        others.append(_Picks(rows, classes, gradients.masked_fill(is_likeliest, 0)))
    return _Picks(*map(torch.cat, zip(first._replace(gradients=own), *others, strict=True)))


class _Sums(torch.autograd.Function):
    """log Σ exp(logit - max) and Σ (logit - max), with the maximum held constant."""

    @staticmethod
    def forward(ctx: Any, held: Held, *tensors: Any) -> tuple[Tensor, ...]:
        projection, features = Projection.from_tensors(tensors), tensors[0]
        index = torch.arange(len(features), device=features.device)
        # With smoothing, the logits' sum is measured too.
        targets = Targets(index.new_zeros(len(index)), projection.width, off=0.5)
        objective = _SoftmaxAndPicks(targets)
        # The kernel's check at its first use is to cover these.
        objective.offsets = index.new_full(index.shape, 2**-10, dtype=torch.float32)
        tiles = _tiles(objective, projection, index, held.whole)
        stats = tiles.measure()
        vars(held).update(projection=projection, objective=objective, stats=stats, inboxes={})
        ctx.held, held.tiles = held, tiles if any(ctx.needs_input_grad) else None
        ctx.set_materialize_grads(False)
        return stats["sum_exp"][0].log(), stats.pop("shifted_sum")[0].clone()

    @staticmethod
    def backward(ctx: Any, upstream: Any, offsets: Any) -> tuple[Tensor | None, ...]:
        held = ctx.held
        inbox = vars(held).get("inboxes", {}).get(torch._C._current_graph_task_id()) or Inbox()
        is_unused = upstream is None and offsets is None and not inbox.picks
        try:
            for reduction in inbox.reductions:
                reduction.differentiate(inbox.reductions, held if is_unused else None)
        finally:  # they may be half overwritten
            tiles, held.tiles = held.tiles, None
        if is_unused:
            del tiles
            gradient, inbox.gradient = inbox.gradient, None
            if gradient is None:
                return (None,) * 4
            features, weight, _ = held.projection.tensors
            return None, *project_back(gradient, features, weight, ctx.needs_input_grad[1:])
        held.check()
        projection, objective, stats = held.projection, held.objective, held.stats
        upstream, offsets = (
            torch.zeros_like(stats["sum_exp"][0]) if x is None else x for x in (upstream, offsets)
        )
        with torch.no_grad(), without_autocast(upstream.device):
            index = torch.arange(len(upstream), device=upstream.device)
            picks = _with_the_likeliest(_Picks(index, stats["argmax"][0], upstream), inbox.picks)
            # Where finding them takes no wait, rows with no gradient are not projected again.
            if upstream.is_cpu and inbox.gradient is None and (tiles is None or len(tiles) > 1):
                live = (upstream != 0) | (offsets != 0)
                live[picks.rows[picks.gradients != 0]] = True
                if not live.all():
                    # The other rows' picks are 0, and may land anywhere.
                    picks = picks._replace(rows=(live.cumsum(0) - 1)[picks.rows])
                    index, upstream, offsets = index[live], upstream[live], offsets[live]
                    stats, tiles = select_rows(stats, index), None
            tiles = tiles or _tiles(objective, projection, index)
            objective.targets = Targets(stats["argmax"][0], projection.width)
            objective.picks, objective.offsets = picks, offsets.contiguous()
            objective.others, inbox.gradient = inbox.gradient, None
            return None, *tiles.differentiate(ctx.needs_input_grad[1:], stats, upstream)[1]


class _Pick(torch.autograd.Function):
    """Leaves its gradient for `_Sums`, which runs after it, to put into the same tiles."""

    @staticmethod
    def forward(ctx: Any, _log_sum: Tensor, values: Tensor, held: Held, *places: Tensor) -> Tensor:
        ctx.held = held
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*places)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradients: Tensor | None) -> tuple[None, ...]:
        if gradients is not None:
            rows, classes = ctx.saved_tensors
            ctx.held.inbox().picks.append(_Picks(rows, classes, gradients))
        return (None,) * 5


class Normalizer:
    """For each row: `maximum`, `argmax`, and of the logits less that, `log_sum` and `total`."""

    def __init__(self, features: Tensor, weight: Tensor, bias: Tensor | None, whole: bool) -> None:
        self.held = Held(whole=whole)
        self.log_sum, self.total = _Sums.apply(self.held, features, weight, bias)
        self.maximum, self.argmax = self.held.stats["max_logit"][0], self.held.stats["argmax"][0]

    @property
    def awaits_backward(self) -> bool:
        return self.log_sum.requires_grad and hasattr(self.held, "stats")

    def logits(self) -> Tensor:
        """All of them, as the one tile that the backward pass then takes."""
        held = self.held
        if held.tiles is None or len(held.tiles) > 1:
            index, held.tiles = torch.arange(len(self.total), device=self.total.device), None
            held.tiles = _tiles(held.objective, held.projection, index, whole=True)
        return held.tiles.only_tile()

    def pick(self, rows: Tensor, classes: Tensor, logits: Tensor) -> Tensor:
        """Give those `logits`, which were computed apart, their gradient.

        They may be rounded otherwise than the tiles' were, yet no log-probability may exceed 0.
        """
        maximum = self.maximum[rows]
        logits = maximum.where(classes == self.argmax[rows], logits.minimum(maximum))
        return _Pick.apply(self.log_sum, logits, self.held, rows, classes)

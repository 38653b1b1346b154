"""The objective of losses that are written in plain PyTorch, beside those of the softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._host import to_device
from .backends import choose_backend
from .objective import Objective, Stats, accumulation_dtype
from .positions import Options, Positions
from .row_probe import compares_rows, note_passed, rows_to_try
from .rows import RowFunction, RowLoss, Rows
from .softmax import SoftmaxObjective

_ON_THE_BATCH = (
    'Take each position\'s loss from linear_cross_entropy or linear_loss with reduction="none", '
    'and compare those: for a term, in one that is registered with on="batch"'
)


def _random_states(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def _name(function: RowFunction) -> str:
    return getattr(function, "__name__", "the function")


def _losses(function: RowFunction, rows: Rows, count: int) -> Tensor:
    losses = function(rows) if count else rows.logits.sum(-1)
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"{_name(function)} must return one loss per position, of shape ({count},), got "
            f'{found}; use reduction="none" inside it. Does it compare rows? {_ON_THE_BATCH}'
        )
    return losses


def _visited(positions: Positions, values: Tensor) -> Tensor:
    dims = len(positions.shape)
    if values.shape[:dims] != positions.shape:
        raise ValueError(
            f"the shape of a RowLoss's inputs must start with the target's, "
            f"{tuple(positions.shape)}, got {tuple(values.shape)}"
        )
    rows = values.reshape(positions.shape.numel(), *values.shape[dims:])
    return to_device(rows, positions.index.device)[positions.index]


class RowObjective(Objective):
    """Adds row losses to what `softmax` gives, which keeps its kernels.

    Statistics, beside that one's: `row_losses`, and with a `token_loss`, `token_losses` for each
    scored view. `share` is the weight of those, and `softmax` then gives its own none.
    """

    def __init__(
        self,
        softmax: SoftmaxObjective,
        positions: Positions,
        options: Options,
        share: float,
        *,
        has_target: bool,
    ) -> None:
        if positions.shard is not None:
            raise ValueError("token_loss and row_losses do not work with a sharded vocabulary")
        self._softmax, self._targets, self._has_target = softmax, positions.targets, has_target
        self._row_losses = [
            replace(loss, inputs=tree_map_only(Tensor, partial(_visited, positions), loss.inputs))
            for loss in options.row_losses
        ]
        self._token_loss, self._share, self._backend = options.token_loss, share, options.backend

    def refuse_what_tiles_would_get_wrong(self, dtype: torch.dtype) -> None:
        """By trial calls of each function."""
        own = [RowLoss(self._token_loss)] if self._token_loss else []
        for loss in [*own, *self._row_losses]:
            try:
                self._try_one_row(loss, dtype)
            except (RuntimeError, IndexError):
                self._refuse_if_it_compares(loss, dtype)  # as `topk(50)` fails on one row
                raise
            self._refuse_if_it_compares(loss, dtype)

    def _call(self, loss: RowLoss, logits: Tensor, rows: slice | Tensor) -> Tensor:
        views, teachers = logits[: self._softmax.views].unbind(), logits[self._softmax.views :]
        given = self._rows(views, teachers, rows, loss.inputs)
        return _losses(loss.function, given, logits.shape[1])

    def _try_one_row(self, loss: RowLoss, dtype: torch.dtype) -> None:
        classes, softmax = self._targets.classes[:1], self._softmax
        shape = (softmax.views + softmax.teachers, len(classes), self._targets.width)
        before = _random_states(classes.device)
        # One with no weight is only logged.
        if (
            self._call(loss, classes.new_zeros(shape, dtype=dtype), slice(1)).requires_grad
            and loss.weight
        ):
            raise ValueError(
                f"{_name(loss.function)} uses a tensor that requires a gradient, which it "
                "would not get; fold it into the model's logits, or detach it"
            )
        if not all(map(torch.equal, before, _random_states(classes.device))):
            raise ValueError(
                f"{_name(loss.function)} draws random numbers, but the backward pass may call "
                "it again; make it a function of its arguments alone"
            )

    def _refuse_if_it_compares(self, loss: RowLoss, dtype: torch.dtype) -> None:
        classes, softmax, width = self._targets.columns, self._softmax, self._targets.width
        function = getattr(loss.function, "stands_for", loss.function)
        count = rows_to_try(function, len(classes), width)
        if not count or not len(classes) or classes.is_meta:
            return
        with torch.no_grad():
            if compares_rows(
                lambda logits, rows: self._call(loss, logits.to(dtype), rows),
                count,
                (softmax.views + softmax.teachers, width),
                classes,
            ):
                raise ValueError(
                    f"{_name(loss.function)} compares rows: a row's loss depends on the others, "
                    f"and it is given only a few at a time. {_ON_THE_BATCH}"
                )
        note_passed(function, count)

    def _rows(
        self, views: Sequence[Tensor], teachers: Tensor, rows: slice | Tensor, inputs: object = None
    ) -> Rows:
        target = self._targets.columns[rows] if self._has_target else None
        return Rows(views, teachers, target, tree_map_only(Tensor, lambda x: x[rows], inputs))

    def _smoothed(self, function: RowFunction, view: Tensor, rows: Rows) -> Tensor:
        """The token loss stands where a cross-entropy has -log p(target)."""
        targets, logits = self._targets, view.to(accumulation_dtype(view.dtype))
        loss = (targets.on - targets.off) * _losses(function, rows, len(view))
        if targets.off or targets.z_loss:
            log_normalizer = logits.logsumexp(-1)
            loss = loss + targets.z_loss * log_normalizer.square()
            if targets.off:
                loss = loss + targets.off * (log_normalizer[:, None] - logits).sum(-1)
        return loss

    def _measure(self, views: Sequence[Tensor], teachers: Tensor, rows: slice) -> Stats:
        count, wide = len(views[0]), accumulation_dtype(teachers.dtype)
        found: dict[str, list[Tensor]] = {"row_losses": []}
        for loss in self._row_losses:
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(loss.weight)):
                given = self._rows(views, teachers, rows, loss.inputs)
                found["row_losses"].append(_losses(loss.function, given, count))
        if self._token_loss:
            found["token_losses"] = [
                self._smoothed(self._token_loss, own[0], self._rows(own, teachers, rows))
                for own in (views, views[::-1])[: self._softmax.terms.scored_views]
            ]
        stats = {name: torch.stack(parts).to(wide) for name, parts in found.items() if parts}
        live = self._targets.live
        return stats if live is None else {k: x.where(live[rows], 0) for k, x in stats.items()}

    def _weighted(self, stats: Stats) -> Tensor | float:
        weights = [loss.weight for loss in self._row_losses]
        parts = list(zip(weights, stats.get("row_losses", ()), strict=True))
        parts += [(self._share, x) for x in stats["token_losses"]] if self._token_loss else []
        return sum(weight * losses for weight, losses in parts if weight)

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        softmax, classes = self._softmax, logits[..., : self._targets.width].detach()
        own = classes[: softmax.views]
        views = [view.detach().requires_grad_(upstream is not None) for view in own]
        # An enclosing checkpoint must not take this short-lived graph for part of its own.
        keep_as_is = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.set_grad_enabled(upstream is not None), keep_as_is:
            measured = self._measure(views, classes[softmax.views :], rows)
            total = self._weighted(measured)
        gradients: Sequence[Tensor | None] = [None] * len(views)
        if isinstance(total, Tensor) and total.requires_grad:
            gradients = torch.autograd.grad(total, views, upstream, allow_unused=True)

        kernels = choose_backend(softmax, self._backend, logits, own.shape[-1]) == softmax.launch
        tile, process = (
            (logits.contiguous(), softmax.launch) if kernels else (logits, softmax.process)
        )
        adds, stats = upstream is not None and softmax.has_gradient, saved_stats or {}
        if adds or not stats:
            stats = process(tile, rows, saved_stats, upstream if adds else None)
        for view, gradient in enumerate(gradients if upstream is not None else ()):
            extra = own.new_zeros(()) if gradient is None else gradient
            if adds:
                torch.add(tile[view, :, : own.shape[-1]], extra, out=own[view])
            else:
                own[view].copy_(extra)
        return {**stats, **{name: value.detach() for name, value in measured.items()}}

    def evaluate(self, stats: Stats) -> Stats:
        values = self._softmax.evaluate(stats)
        values["loss"] = values["loss"] + self._weighted(stats)
        if self._token_loss:
            values["first_loss"] = stats["token_losses"][0]
        return {**values, "row_losses": stats["row_losses"]} if self._row_losses else values

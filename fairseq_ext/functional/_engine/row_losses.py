"""The objective of losses that are written in plain PyTorch, beside those of the softmax."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._host import to_device
from .backends import choose_backend
from .blocks import Block, run_block
from .objective import Objective, Stats, accumulation_dtype
from .positions import Options, Positions
from .row_probe import compares_rows, note_passed, origin_of, rows_to_try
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


@dataclass(frozen=True)
class _Given:
    """Stands for a tensor with a row for each position, by its place among those."""

    place: int


class RowObjective(Objective):
    """Adds row losses to what `softmax` gives, which keeps its kernels.

    Statistics, beside that one's: `own_losses` has the row losses, and then any `token_loss` of
    each scored view. `share` is the weight of those, and `softmax` then gives its own none.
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
        self._softmax, self._targets, self._row_losses = (
            softmax,
            positions.targets,
            options.row_losses,
        )
        self._token_loss, self._backend = options.token_loss, options.backend
        self._weights = [loss.weight for loss in self._row_losses]
        self._weights += [share] * softmax.terms.scored_views if self._token_loss else []
        # A weight may follow a ramp, so the function that is compiled does not see it.
        self._learns = [bool(weight) for weight in self._weights]
        self._tensors: list[Tensor] = []

        def given(values: Tensor) -> _Given:
            self._tensors.append(values)
            return _Given(len(self._tensors) - 1)

        inputs = [loss.inputs for loss in self._row_losses]
        inputs = tree_map_only(Tensor, partial(_visited, positions), inputs)
        target = self._targets.columns if has_target else None
        self._given = tree_map_only(Tensor, given, (target, self._targets.live, inputs))
        functions = [self._token_loss, *(loss.function for loss in self._row_losses)]
        self._kind = tuple(origin_of(getattr(x, "stands_for", x)) for x in functions)

    def refuse_what_tiles_would_get_wrong(self, dtype: torch.dtype) -> None:
        """By trial calls of each function."""
        own = [(RowLoss(self._token_loss), None)] if self._token_loss else []
        for loss, inputs in [*own, *zip(self._row_losses, self._given[2], strict=True)]:
            loss = replace(loss, inputs=inputs)
            try:
                self._try_one_row(loss, dtype)
            except (RuntimeError, IndexError):
                self._refuse_if_it_compares(loss, dtype)  # as `topk(50)` fails on one row
                raise
            self._refuse_if_it_compares(loss, dtype)

    def _call(self, loss: RowLoss, logits: Tensor, rows: slice | Tensor) -> Tensor:
        planes, views = logits.unbind(), self._softmax.views
        given = tree_map_only(
            _Given, lambda x: self._tensors[x.place][rows], (self._given[0], loss.inputs)
        )
        return _losses(loss.function, Rows(planes[:views], planes[views:], *given), logits.shape[1])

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

    def _smoothed(self, view: Tensor, rows: Rows) -> Tensor:
        """The token loss stands where a cross-entropy has -log p(target)."""
        assert self._token_loss is not None
        targets, logits = self._targets, view.to(accumulation_dtype(view.dtype))
        loss = (targets.on - targets.off) * _losses(self._token_loss, rows, len(view))
        if targets.off or targets.z_loss:
            log_normalizer = logits.logsumexp(-1)
            loss = loss + targets.z_loss * log_normalizer.square()
            if targets.off:
                loss = loss + targets.off * (log_normalizer[:, None] - logits).sum(-1)
        return loss

    def _measure(self, block: list[Tensor]) -> list[Tensor]:
        """Each loss and then all of them, from the logits and `_tensors`."""
        own, planes = self._softmax.views, self._softmax.views + self._softmax.teachers
        views, teachers, count = block[:own], block[own:planes], len(block[0])
        target, live, inputs = tree_map_only(_Given, lambda x: block[planes + x.place], self._given)
        found = []
        for n, learns in enumerate(self._learns):
            with torch.set_grad_enabled(torch.is_grad_enabled() and learns):
                if n < len(inputs):
                    rows = Rows(views, teachers, target, inputs[n])
                    losses = _losses(self._row_losses[n].function, rows, count)
                else:
                    order = views if n == len(inputs) else views[::-1]
                    losses = self._smoothed(order[0], Rows(order, teachers, target))
            losses = losses.to(accumulation_dtype(block[0].dtype))
            found.append(losses if live is None else losses.where(live, 0))
        return [*found, torch.stack(found)]

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        softmax, classes = self._softmax, logits[..., : self._targets.width].detach()
        own, inputs = classes[: softmax.views], [*classes, *(x[rows] for x in self._tensors)]
        block = Block(self._measure, inputs, tuple(range(len(classes))))
        if upstream is not None:
            weighted = [upstream * weight for weight in self._weights]
            block = block._replace(wanted=tuple(range(len(own))), upstream=weighted)
        (*_, losses), gradients = run_block(block, None if self._backend == "torch" else self._kind)

        kernels = choose_backend(softmax, self._backend, logits, own.shape[-1]) == softmax.launch
        tile, process = (
            (logits.contiguous(), softmax.launch) if kernels else (logits, softmax.process)
        )
        adds, stats = upstream is not None and softmax.has_gradient, saved_stats or {}
        if adds or not stats:
            stats = process(tile, rows, saved_stats, upstream if adds else None)
        for view, gradient in enumerate(gradients):
            if adds:
                torch.add(tile[view, :, : own.shape[-1]], gradient, out=own[view])
            else:
                own[view].copy_(gradient)
        return {**stats, "own_losses": losses}

    def evaluate(self, stats: Stats) -> Stats:
        values, losses, count = (
            self._softmax.evaluate(stats),
            stats["own_losses"],
            len(self._row_losses),
        )
        parts = zip(self._weights, losses, strict=True)
        values["loss"] = values["loss"] + sum(weight * x for weight, x in parts if weight)
        if self._token_loss:
            values["first_loss"] = losses[count]
        return {**values, "row_losses": losses[:count]} if count else values

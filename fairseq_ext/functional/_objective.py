"""Cross-entropy, a second view and teachers together, in one pass over the tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ._engine import (
    CROSS_ENTROPY,
    LOG_PROBS,
    LogProbs,
    Options,
    RowFunction,
    RowLoss,
    Terms,
    TwoViewOutput,
    check_range,
    not_compiled,
    projection_of,
    reduce,
    score_terms,
)
from ._parallel import VocabShard

_TERMS = {"kl", "teacher_kl", "row_losses"}


@dataclass(frozen=True)
class ObjectiveOutput(TwoViewOutput):
    """A `LossOutput` with the divergences, as detached and unweighted sums in nats.

    Attributes:
        kl: the views' symmetric KL; 0 with one view.
        teacher_kl: the scored views' KL from the teachers; 0 with none.
        row_losses: one for each `RowLoss`.
        kept: how many of the `count` positions drop-worst has left in `loss` and those three.
    """

    teacher_kl: Tensor
    row_losses: Tensor
    kept: int
    _rows: Any = field(default=None, repr=False, compare=False)

    def nll_by_position(self) -> Tensor:
        """What `nll` adds up, in the target's shape."""
        positions, values, _ = self._rows
        return positions.spread(values["nll"])

    def weighted(self) -> ObjectiveOutput:
        """With `position_weight` in the sums of the KLs and the row losses."""
        positions, values, _ = self._rows
        names = () if positions.weights is None else values.keys() & _TERMS
        return replace(self, **{name: (values[name] * positions.weights).sum(-1) for name in names})

    def weight_by_position(self) -> Tensor:
        """`position_weight` in the target's shape, or 1; but 0 where it is ignored or dropped."""
        positions, values, dropped = self._rows
        weights = torch.ones_like(values["nll"]) if positions.weights is None else positions.weights
        weights = weights if positions.targets.live is None else weights * positions.targets.live
        return positions.spread(weights if dropped is None else weights.index_fill(0, dropped, 0))


@not_compiled
def linear_objective(
    views: Sequence[Tensor],
    weight: Tensor | LogProbs | None,
    target: Tensor | None,
    *,
    terms: Terms = CROSS_ENTROPY,
    teachers: Sequence[tuple[Tensor, Tensor | LogProbs | None, Tensor | None]] = (),
    row_losses: Sequence[RowLoss] = (),
    token_loss: RowFunction | None = None,
    bias: Tensor | None = None,
    drop_worst_ratio: float = 0.0,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    position_weight: Tensor | None = None,
    reduction: str = "mean",
    shard: VocabShard | None = None,
    backend: str = "auto",
    tile_rows: int | None = None,
) -> ObjectiveOutput:
    """Any mix of cross-entropy, R3F's or R-Drop's KL and distillation, with no logits matrix.

    With p and q the views' distributions, and α, T and the rest from `terms`, per position

        score(view) = (1 - α) × cross-entropy(view) + α T² KL(teacher_T ‖ view_T)
        loss = Σ score over the first `scored_views` + kl_weight × (KL(p‖q) + KL(q‖p))
               + Σ weight × function(rows) over `row_losses`

    Args:
        views: one or two of `[..., D]`. `nll` and `correct` add up over the scored ones.
        target: `[...]`. With None every position counts, and the cross-entropy is left out, for a
            caller that has a likelihood of its own.
        teachers: each one's `(hidden, weight, bias)`, of any width. They get no gradient. Several
            stand for the mean of their probabilities at temperature T.
        token_loss: takes the place of -log p(target) in each scored view's cross-entropy. It is
            a `RowLoss`'s function, and `rows.logits` are that view's.
        drop_worst_ratio: keep only the `int(n × (1 - ratio))` of the n positions at which the
            first view's cross-entropy is lowest. The others lose all their terms.

    The other arguments are those of `linear_cross_entropy`.

    >>> import torch
    >>> hidden, weight, target = torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([0, 1])
    >>> teacher = (torch.tensor([[0.5, 0.5, 0, 0]] * 2).log(), None, None)
    >>> terms = Terms(scored_views=2, kl_weight=1.0, teacher_weight=0.5)
    >>> linear_objective([hidden, hidden], weight, target, terms=terms, teachers=[teacher]).loss
    tensor(2.0794)
    """
    options = Options(
        label_smoothing,
        smooth_over,
        z_loss,
        ignore_index,
        reduction,
        shard,
        backend,
        tile_rows,
        position_weight,
        token_loss,
        row_losses,
    )
    check_range("drop_worst_ratio", drop_worst_ratio, 0, 1, open_high=True)
    if isinstance(views, Tensor):
        raise ValueError("views must be a list of one or two tensors, got a tensor")
    if drop_worst_ratio and (target is None or not terms.scored_views):
        raise ValueError("drop_worst_ratio ranks by cross-entropy, so it needs a scored target")
    values, positions = score_terms(
        projection_of(views, weight, bias),
        target,
        options,
        terms,
        [projection_of([hidden], *linear_map) for hidden, *linear_map in teachers],  # type: ignore[arg-type]
        weight is LOG_PROBS,
        per_position=drop_worst_ratio > 0,
    )
    kept, dropped = int(positions.count * (1 - drop_worst_ratio)), None
    if drop_worst_ratio:
        losses, live = values["first_loss"].detach(), positions.targets.live
        losses = losses if live is None else losses.where(live, -torch.inf)
        # A stable sort breaks ties the same way on every device.
        dropped = losses.sort(stable=True).indices[len(losses) - positions.count + kept :]
        for name in values.keys() & {"loss", *_TERMS}:
            values[name] = values[name].index_fill(-1, dropped, 0)
    fields = reduce(values, positions, reduction, kept)
    nothing = fields["nll"].new_zeros(())
    absent = {"kl": nothing, "teacher_kl": nothing, "row_losses": nothing[None][:0]}
    reported = {name: value for name, value in values.items() if name != "loss"}
    return ObjectiveOutput(kept=kept, _rows=(positions, reported, dropped), **{**absent, **fields})

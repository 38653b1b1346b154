"""Cross-entropy, a second view and teachers together, in one pass over the tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ._engine import (
    CROSS_ENTROPY,
    LOG_PROBS,
    LogProbs,
    Objective,
    Options,
    Positions,
    Projection,
    RowFunction,
    RowLoss,
    RowObjective,
    SoftmaxObjective,
    Stats,
    Terms,
    check_projection,
    check_range,
    locate,
    not_compiled,
    projection_of,
    scaled,
    score_log_probs,
    tiled_loss,
)
from ._outputs import ObjectiveOutput
from ._parallel import VocabShard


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
        label_smoothing=label_smoothing,
        smooth_over=smooth_over,
        z_loss=z_loss,
        ignore_index=ignore_index,
        reduction=reduction,
        shard=shard,
        backend=backend,
        tile_rows=tile_rows,
        position_weight=position_weight,
        token_loss=token_loss,
        row_losses=row_losses,
    )
    if isinstance(views, Tensor):
        raise ValueError("views must be a list of one or two tensors, got a tensor")
    terms.check_against(len(views), len(teachers))
    check_range("drop_worst_ratio", drop_worst_ratio, 0, 1, open_high=True)
    is_scored = target is not None and terms.scored_views > 0
    if drop_worst_ratio and not is_scored:
        raise ValueError("drop_worst_ratio ranks by cross-entropy, so it needs a scored target")
    if token_loss and not is_scored:
        raise ValueError("token_loss needs a scored target")
    if weight is LOG_PROBS and (z_loss or shard is not None):
        raise ValueError("z_loss and shard need logits, not LOG_PROBS")

    kind = "logits" if weight is None else "hidden"
    names = [kind] if len(views) == 1 else [f"{kind}_a", f"{kind}_b"]
    projection = projection_of(views, weight, bias)
    projection, positions = locate(projection, names, target, options, terms.kl_on_ignored)
    theirs = [_checked_teacher(teacher, projection, positions) for teacher in teachers]
    share = terms.likelihood_share
    terms = replace(terms, likelihood_weight=0) if token_loss else terms
    # A model that normalises in its own way is scored on its log-probabilities as they are.
    is_apart = weight is LOG_PROBS and is_scored
    values: Stats = {}
    if not is_apart or len(views) > 1 or teachers or token_loss or row_losses:
        supervised = target is not None and not is_apart
        softmax = SoftmaxObjective(
            positions.targets, terms, len(views), len(teachers), supervised=supervised
        )
        objective: Objective = softmax
        if token_loss or row_losses:
            objective = RowObjective(
                softmax, positions, options, share, has_target=target is not None
            )
            objective.refuse_what_tiles_would_get_wrong(projection.logit_dtype())
        loss, values = tiled_loss(
            objective,
            projection,
            positions.index,
            summed=reduction != "none" and not drop_worst_ratio,
            backend=backend if objective.has_kernel else "torch",
            tile_rows=tile_rows,
            shard=positions.shard,
            teachers=theirs,
            weights=positions.weights,
        )
        values = {**values, "loss": loss}
    if is_apart:
        values = _with_log_probs(values, projection, positions, terms, bool(token_loss))

    kept, dropped = int(positions.count * (1 - drop_worst_ratio)), None
    if drop_worst_ratio:
        losses, live = values["first_loss"].detach(), positions.targets.live
        losses = losses if live is None else losses.where(live, -torch.inf)
        # A stable sort breaks ties the same way on every device.
        dropped = losses.sort(stable=True).indices[len(losses) - positions.count + kept :]
        for name in values.keys() & {"loss", "kl", "teacher_kl", "row_losses"}:
            values[name] = values[name].index_fill(-1, dropped, 0)
    loss = values.pop("loss")
    if reduction == "none":
        loss = positions.spread(loss)
    elif loss.dim():
        loss = loss.sum()
    loss = loss / max(kept, 1) if reduction == "mean" else loss
    nll, correct = values["nll"].sum(-1), values["correct"].sum(-1)
    count = positions.index.new_full((), positions.count)
    return ObjectiveOutput(loss, nll, correct, count, kept, positions, values, dropped)


def _with_log_probs(
    values: Stats, projection: Projection, positions: Positions, terms: Terms, is_ranked: bool
) -> Stats:
    """Adds their cross-entropy to what the tiles gave. With `is_ranked`, those rank the rows."""
    scored = projection.views[: terms.scored_views]
    own = score_log_probs(scored, positions.index, positions.targets)
    loss = scaled(own["loss"], terms.likelihood_share)
    loss = loss if positions.weights is None else loss * positions.weights
    if values:
        loss = values["loss"] + (loss if values["loss"].dim() else loss.sum())
    ranks = {"first_loss": values["first_loss"]} if is_ranked else {}
    return {**values, **own, "loss": loss, **ranks}


def _checked_teacher(
    given: tuple[Tensor, Tensor | LogProbs | None, Tensor | None],
    student: Projection,
    positions: Positions,
) -> Projection:
    hidden, weight, bias = given
    teacher = projection_of([hidden], weight, bias)
    if positions.shard is not None:
        raise ValueError("teachers do not work with a sharded vocabulary")
    try:
        check_projection(teacher, ["teacher_hidden"])
    except ValueError as problem:
        raise ValueError(f"in the teacher, {problem}") from None
    ours, theirs = ((*x.views[0].shape[:-1], x.width) for x in (student, teacher))
    if ours != theirs:
        raise ValueError(f"the student's logits have shape {ours} but the teacher's {theirs}")
    return teacher

"""From checked options to the fields of a result, for every loss that `SoftmaxObjective` serves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from .checks import check_projection
from .compiler import not_compiled
from .log_probs import score_log_probs
from .objective import Objective, Stats
from .projection import Projection
from .row_losses import RowObjective
from .softmax import SoftmaxObjective, scaled
from .terms import CROSS_ENTROPY, Terms
from .token_loss import Options, Positions, locate, reduce, score


@not_compiled
def objective_fields(
    projection: Projection,
    target: Tensor | None,
    options: Options,
    terms: Terms = CROSS_ENTROPY,
    teachers: Sequence[Projection] = (),
    *,
    normalized: bool = False,
) -> Stats:
    """`kl` and `teacher_kl` are among them if there are two views, and if there are teachers."""
    values, positions = score_terms(projection, target, options, terms, teachers, normalized)
    return reduce(values, positions, options.reduction)


def score_terms(
    projection: Projection,
    target: Tensor | None,
    options: Options,
    terms: Terms,
    teachers: Sequence[Projection],
    normalized: bool,
    *,
    per_position: bool = False,
) -> tuple[Stats, Positions]:
    """`normalized` says that the views are log-probabilities, which are scored as they are."""
    views = len(projection.views)
    terms.check_against(views, len(teachers))
    if normalized and (options.z_loss or options.shard is not None):
        raise ValueError("z_loss and shard need logits, not LOG_PROBS")
    if options.token_loss and (target is None or not terms.scored_views):
        raise ValueError("token_loss needs a scored target")
    kind = "logits" if projection.weight is None and not normalized else "hidden"
    names = [kind] if views == 1 else [f"{kind}_a", f"{kind}_b"]
    projection, positions = locate(projection, names, target, options, terms.kl_on_ignored)
    for teacher in teachers:
        _check_teacher(teacher, projection, positions)
    share, functions = terms.likelihood_share, bool(options.token_loss or options.row_losses)
    if options.token_loss:
        terms = replace(terms, likelihood_weight=0)
    apart = normalized and target is not None and terms.scored_views > 0
    if apart:
        scored = projection.views[: terms.scored_views]
        hard = score_log_probs(scored, positions.index, positions.targets)
        hard["loss"] = scaled(hard["loss"], terms.likelihood_share)
        if positions.weights is not None:
            hard["loss"] = hard["loss"] * positions.weights
        if views == 1 and not teachers and not functions:
            return hard, positions
    supervised = target is not None and not apart
    softmax = SoftmaxObjective(
        positions.targets, terms, views, len(teachers), supervised=supervised
    )
    objective: Objective = softmax
    if functions:
        objective = RowObjective(softmax, positions, options, share, has_target=target is not None)
        objective.refuse_what_tiles_would_get_wrong(projection.logit_dtype())
    values = score(
        objective, projection, positions, options, per_position=per_position, teachers=teachers
    )
    if apart:
        own = hard["loss"] if values["loss"].dim() else hard["loss"].sum()
        ranked = {"first_loss": values["first_loss"]} if options.token_loss else {}
        values.update(hard, loss=values["loss"] + own, **ranked)
    return values, positions


def _check_teacher(teacher: Projection, student: Projection, positions: Positions) -> None:
    if positions.shard is not None:
        raise ValueError("teachers do not work with a sharded vocabulary")
    try:
        check_projection(teacher, ["teacher_hidden"])
    except ValueError as problem:
        raise ValueError(f"in the teacher, {problem}") from None
    ours, theirs = ((*x.views[0].shape[:-1], x.width) for x in (student, teacher))
    if ours != theirs:
        raise ValueError(f"the student's logits have shape {ours} but the teacher's {theirs}")

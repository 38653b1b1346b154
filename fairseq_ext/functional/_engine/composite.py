"""From checked options to the fields of a result, for every loss that `SoftmaxObjective` serves."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .checks import check_projection
from .compiler import not_compiled
from .log_probs import score_log_probs
from .objective import Stats
from .projection import Projection
from .softmax import SoftmaxObjective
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
    kind = "logits" if projection.weight is None and not normalized else "hidden"
    names = [kind] if views == 1 else [f"{kind}_a", f"{kind}_b"]
    projection, positions = locate(projection, names, target, options, terms.kl_on_ignored)
    for teacher in teachers:
        _check_teacher(teacher, projection, positions)
    apart = normalized and target is not None and terms.scored_views > 0
    if apart:
        scored = projection.views[: terms.scored_views]
        hard = score_log_probs(scored, positions.index, positions.targets)
        if positions.weights is not None:
            hard["loss"] = hard["loss"] * positions.weights
        if views == 1 and not teachers:
            return hard, positions
    supervised = target is not None and not apart
    objective = SoftmaxObjective(
        positions.targets, terms, views, len(teachers), supervised=supervised
    )
    values = score(
        objective, projection, positions, options, per_position=per_position, teachers=teachers
    )
    if apart:
        own = hard["loss"] if values["loss"].dim() else hard["loss"].sum()
        values.update(hard, loss=values["loss"].add(own, alpha=1 - terms.teacher_weight))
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

"""The KL terms between CTC heads, over the unpadded frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...functional import Terms, linear_objective
from .. import CtcHead
from ..terms import CtcTerms, Values, Views


def frame_divergences(
    views: Views, teachers: Sequence[CtcHead], terms: CtcTerms, backend: str
) -> Values:
    """Their weighted sum `loss`, and the unweighted `kl`, `teacher_kl` and `consistency`."""
    first = views.scores[0]
    length = first.features.shape[1]
    for teacher in teachers:
        if teacher.features.shape[1] != length:
            raise ValueError(
                f"the teacher makes {teacher.features.shape[1]} frames of a batch and the student "
                f"{length}; give a teacher with the student's conv_feature_layers"
            )
    live = torch.arange(length, device="cpu") < first.lengths[:, None]
    clip, frame = live.nonzero().to(first.features.device, non_blocking=True).unbind(1)
    rows = [view.features[clip, frame] for view in views.scores]
    how: Any = {"bias": first.bias, "reduction": "sum", "backend": backend}
    how["position_weight"] = None if views.weights is None else views.weights[clip]

    def divergence(own: Sequence[Tensor], theirs: Sequence[Any], weights: Terms) -> Any:
        return linear_objective(own, first.weight, None, terms=weights, teachers=theirs, **how)

    values: Values = {"loss": 0}
    if teachers or terms.kl_weight or terms.consistency_weight is None:
        theirs = [(x.features[clip, frame], x.weight, x.bias) for x in teachers]
        weights = Terms(
            scored_views=terms.scored_views,
            kl_weight=terms.kl_weight,
            teacher_weight=terms.teacher_weight * terms.view_share,
            temperature=terms.temperature,
        )
        result = divergence(rows, theirs, weights)
        values.update(loss=result.loss, kl=result.kl, teacher_kl=result.teacher_kl)
    if terms.consistency_weight is not None:
        # A teacher gets no gradient, which is the stopped one that CR-CTC asks for.
        halves = [
            divergence([own], [(other, first.weight, first.bias)], Terms(teacher_weight=0.5))
            for own, other in (rows, rows[::-1])
        ]
        added = terms.consistency_weight * sum(half.loss for half in halves)
        values["loss"] = values["loss"] + added
        values["consistency"] = sum(half.teacher_kl for half in halves) / 2
    return values

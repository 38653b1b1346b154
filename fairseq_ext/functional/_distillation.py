"""Knowledge distillation (Hinton et al., 2015) on the tile loop."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ._head import Head
from ._objective import Stats
from ._softmax import CrossEntropy, Targets
from ._token_loss import Options, TwoViewOutput, token_loss


class Distillation(CrossEntropy):
    """(1 - α) × cross-entropy + α T² KL(t‖s), for a student's view and then a teacher's.

    s and t are their distributions at temperature T. The KL term's gradient is α T (s - t).
    """

    def __init__(self, targets: Targets, alpha: float, temperature: float) -> None:
        super().__init__(targets)
        self.alpha = alpha
        self.temperature = temperature

    def process(
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = self.shift(logits, rows, known)
        gap = logits[1] - logits[0] if known is None else None
        soft = torch.mul(logits, 1 / self.temperature).exp_()
        student = logits[:1]
        self.exponentiate(student, stats)
        if gap is not None:
            stats["soft_total"] = totals = soft.sum(-1)
            # A class to which the teacher gives -inf adds nothing.
            mean_gap = gap.mul_(soft[1]).nansum(-1) / (totals[1] * self.temperature)
            stats["kl"] = mean_gap + (totals[0] / totals[1]).log()
        if upstream is not None:
            hard_upstream = upstream * (1 - self.alpha)
            student.mul_((self.softmax_weight(stats, hard_upstream) / stats["total"])[..., None])
            self.subtract_target(student, rows, hard_upstream)
            soft.mul_((upstream * (self.alpha * self.temperature) / stats["soft_total"])[..., None])
            student.add_(soft[0]).sub_(soft[1])
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        values = super().evaluate(stats)
        values["kl"] = stats["kl"].clamp(min=0)
        soft_loss = self.alpha * self.temperature**2 * values["kl"]
        return {**values, "loss": (1 - self.alpha) * values["loss"] + soft_loss}


def head_distillation_loss(
    student: Head,
    teacher: Head,
    target: Tensor,
    options: Options,
    *,
    alpha: float,
    temperature: float,
) -> TwoViewOutput:
    """The teacher may have another hidden size, and gets no gradient."""
    shapes = [(*head.views[0].shape[:-1], head.width) for head in (student, teacher)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the student's logits have shape {shapes[0]} but the teacher's {shapes[1]}"
        )
    objective = partial(Distillation, alpha=alpha, temperature=temperature)
    return TwoViewOutput(
        **token_loss(objective, student, ["student"], target, options, frozen=teacher)
    )

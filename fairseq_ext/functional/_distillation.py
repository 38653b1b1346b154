"""Knowledge distillation (Hinton et al., 2015) on the tile loop."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from . import _triton
from ._cross_entropy import CrossEntropy, sum_exp_of
from ._engine import Head, LogitBounds, Options, Stats, Targets, TwoViewOutput, token_loss


class Distillation(CrossEntropy):
    """(1 - α) × cross-entropy + α T² KL(t‖s), for a student's view and then a teacher's.

    s and t are their distributions at temperature T. The KL term's gradient is α T (s - t).
    Further statistics: `kl`, and per view `soft_sum_exp`, which is `sum_exp` at that temperature.
    """

    def __init__(self, targets: Targets, alpha: float, temperature: float) -> None:
        super().__init__(targets, weight=1 - alpha)
        self.alpha = alpha
        self.temperature = temperature

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = saved_stats or self.measure_logits(logits, rows)
        # The cross-entropy is the student's alone.
        own = {name: value[:1] for name, value in stats.items()}
        gradient = self.softmax(logits[:1], own)
        cooling = 1 / self.temperature
        shifted = torch.add(stats["max_logit"][..., None] * -cooling, logits, alpha=cooling)
        soft = shifted.softmax(-1)
        if saved_stats is None:
            sums = sum_exp_of(soft, stats["argmax"])
            # A class to which the teacher gives -inf adds nothing.
            mean_gap = shifted[1].sub_(shifted[0]).mul_(soft[1]).nansum(-1)
            kl = mean_gap + (sums[0] / sums[1]).log()
            stats.update(sum_exp=own["sum_exp"], soft_sum_exp=sums, kl=kl)
        if upstream is not None:
            gradient.mul_(self.softmax_factor(own, rows)[..., None])
            gradient.add_(soft[0].sub_(soft[1]), alpha=self.alpha * self.temperature)
            self.write_gradient(gradient, logits[:1], rows, upstream)
        return stats

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        targets, temperature = self.targets, self.temperature
        stats = saved_stats or _triton.measure_distillation(tile, targets, rows, temperature)
        if upstream is not None:
            _triton.distillation_gradient(
                tile, targets, rows, stats, upstream, self.alpha, temperature
            )
        return stats

    def gradient_bound(self, logits: LogitBounds) -> float | Tensor:
        return super().gradient_bound(logits) + self.alpha * self.temperature

    def evaluate(self, stats: Stats) -> Stats:
        values = super().evaluate(stats)
        values["kl"] = stats["kl"].clamp(min=0)
        values["loss"].mul_(self.weight).add_(values["kl"], alpha=self.alpha * self.temperature**2)
        return values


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

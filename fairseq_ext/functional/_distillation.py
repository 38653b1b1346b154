"""Knowledge distillation (Hinton et al., 2015) on the tile loop."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from . import _triton
from ._cross_entropy import CrossEntropy, sum_exp_of
from ._engine import (
    Head,
    LogitBounds,
    Options,
    Stats,
    Targets,
    TwoViewOutput,
    check_head,
    check_range,
    not_compiled,
    token_loss,
)
from ._log_probs import LOG_PROBS, LogProbs, head_of, score_log_probs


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


def linear_distillation_loss(
    hidden: Tensor,
    weight: Tensor | LogProbs | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor | LogProbs | None,
    target: Tensor,
    *,
    alpha: float = 0.5,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
    tile_rows: int | None = None,
) -> TwoViewOutput:
    """`(1 - α) × cross-entropy + α T² KL(teacher‖student)`, with neither's logits matrix.

    Args:
        teacher_hidden: `[..., E]`. The teacher may have another width, and gets no gradient.
        teacher_weight: `[V, E]`, or None or `LOG_PROBS` as for `weight`.
        alpha: the KL term's share of the loss.
        temperature: T, which divides both models' logits in the KL term.

    The other arguments are those of `linear_cross_entropy`. `kl` is the sum without α T².

    >>> import torch
    >>> hidden, weight, target = torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([0, 1])
    >>> teacher_logits = torch.tensor([[0.5, 0.5, 0, 0]] * 2).log()
    >>> linear_distillation_loss(hidden, weight, teacher_logits, None, target, alpha=1.0).loss
    tensor(0.6931)
    """
    check_range("alpha", alpha, 0, 1)
    check_range("temperature", temperature, open_low=True)
    options = Options(
        label_smoothing, smooth_over, z_loss, ignore_index, reduction, None, backend, tile_rows
    )
    student = head_of((hidden,), weight, bias)
    teacher = head_of((teacher_hidden,), teacher_weight, teacher_bias)
    _check_teacher(student, teacher)

    def loss(share: float) -> TwoViewOutput:
        objective = partial(Distillation, alpha=share, temperature=temperature)
        fields = token_loss(objective, student, ["hidden"], target, options, frozen=teacher)
        return TwoViewOutput(**fields)

    if weight is not LOG_PROBS:
        return loss(alpha)
    hard, soft = score_log_probs(hidden, target, options), loss(1)
    return replace(soft, loss=(1 - alpha) * hard.loss + alpha * soft.loss, nll=hard.nll)


@not_compiled
def _check_teacher(student: Head, teacher: Head) -> None:
    check_head(student, ["hidden"])
    try:
        check_head(teacher, ["teacher_hidden"])
    except ValueError as problem:
        raise ValueError(f"in the teacher, {problem}") from None
    shapes = [(*head.views[0].shape[:-1], head.width) for head in (student, teacher)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"the student's logits have shape {shapes[0]} but the teacher's {shapes[1]}"
        )

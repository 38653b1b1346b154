"""Distillation (Hinton et al., 2015): each scored view learns from frozen teachers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...functional import RowLoss
from ...metrics import Mean
from .. import (
    Batch,
    FusedLoss,
    Likelihood,
    Plan,
    Rows,
    Task,
    TeacherKL,
    Term,
    Values,
    choice,
    number,
    register_term,
    within,
)


@dataclass
class DistillConfig:
    distill_alpha: Any = number(0.5, "the divergence's share of the loss", within(0, 1))
    distill_temperature: Any = number(1.0, "softens both distributions", within(open_low=True))
    distill_divergence: Any = choice(("forward", "reverse", "jsd"), "the divergence")


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    # A class that is masked with -inf then adds 0, and not NaN.
    return (logits / temperature).log_softmax(-1).clamp(min=-1e4)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _jsd(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


def _from_teachers(cfg: DistillConfig, scored_views: int, rows: Rows) -> Tensor:
    temperature, divergence = (
        cfg.distill_temperature,
        _jsd if cfg.distill_divergence == "jsd" else _kl,
    )
    each = _log_softmax(rows.teachers, temperature)
    log_t = each[0] if len(each) == 1 else each.logsumexp(0) - math.log(len(each))
    views = [rows.logits] if scored_views == 1 else [rows.logits, rows.second_logits]
    return temperature**2 * sum(divergence(_log_softmax(x, temperature), log_t) for x in views)


@register_term("distill", teacher=True, dataclass=DistillConfig)
class Distill(Term):
    statistics = (Mean("distill_kl", bits=True, optional=True),)
    communicates = False

    def __init__(self, cfg: DistillConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.weight_range = (0, 1 / cfg.distill_alpha)

    @staticmethod
    def is_on(cfg: DistillConfig) -> bool:
        return cfg.distill_alpha > 0

    def __str__(self) -> str:
        cfg = self.cfg
        divergence = f", {cfg.distill_divergence}" * (cfg.distill_divergence != "forward")
        return f"alpha {cfg.distill_alpha:g}, temperature {cfg.distill_temperature:g}{divergence}"

    def check(self, criterion: Likelihood) -> None:
        for name, default in (("temperature", 1), ("divergence", "forward")):
            if criterion.predicts == "numbers" and getattr(self.cfg, f"distill_{name}") != default:
                raise ValueError(
                    f"--distill-{name} is for classes; leave it out with --regression-target"
                )

    def plan(self, plan: Plan, weight: float) -> None:
        plan.likelihood_share *= max(0, 1 - weight * self.cfg.distill_alpha)

    def loss(self, batch: Batch) -> FusedLoss:
        if self.cfg.distill_divergence == "forward":
            return TeacherKL(self.cfg.distill_temperature)
        return RowLoss(partial(_from_teachers, self.cfg, batch.plan.scored_views))

    def scale(self, batch: Batch) -> float:
        return self.cfg.distill_alpha * batch.plan.view_share

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"distill_kl": total / (self.cfg.distill_temperature**2 * batch.plan.scored_views)}

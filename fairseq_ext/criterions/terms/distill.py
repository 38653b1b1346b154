"""Distillation (Hinton et al., 2015): each scored view learns from frozen teachers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...adapters.heads import Plan
from ...adapters.protocols import Task
from ...metrics import Mean
from .._base import Values
from .._batch import Batch, TeacherKL
from .._flags import choice, number, within
from .._likelihood import Likelihood
from .._registry import register_term
from .._term import Term


@dataclass
class DistillConfig:
    distill_alpha: Any = number(0.5, "the divergence's share of the loss", within(0, 1))
    distill_temperature: Any = number(1.0, "softens both distributions", within(open_low=True))
    distill_divergence: Any = choice(("forward", "reverse", "jsd"), "the divergence")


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
        divergence = "" if cfg.distill_divergence == "forward" else f", {cfg.distill_divergence}"
        return f"alpha {cfg.distill_alpha:g}, temperature {cfg.distill_temperature:g}{divergence}"

    def check(self, criterion: Likelihood) -> None:
        for name, default in (("temperature", 1), ("divergence", "forward")):
            if criterion.predicts == "numbers" and getattr(self.cfg, f"distill_{name}") != default:
                raise ValueError(
                    f"--distill-{name} is for classes; leave it out with --regression-target"
                )

    def plan(self, plan: Plan, weight: float) -> None:
        plan.likelihood_share *= max(0, 1 - weight * self.cfg.distill_alpha)

    def loss(self, batch: Batch) -> TeacherKL:
        return TeacherKL(self.cfg.distill_temperature, divergence=self.cfg.distill_divergence)

    def scale(self, batch: Batch) -> float:
        return self.cfg.distill_alpha * batch.plan.view_share

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"distill_kl": total / (self.cfg.distill_temperature**2 * batch.plan.scored_views)}

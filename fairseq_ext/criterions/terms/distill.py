"""Distillation (Hinton et al., 2015): each scored view learns from frozen teachers."""

from dataclasses import dataclass, replace
from typing import Any

from ...functional import Terms
from ...metrics import Mean
from .. import Model, Sample, Step, Task, Teacher
from .._flags import TermConfig, flag, number, within
from .term import Passes, Term, Values, Views


@dataclass
class DistillConfig(TermConfig):
    teacher_path: Any = flag(None, "the teacher's checkpoint; a.pt:b.pt is an ensemble")
    teacher_data: Any = flag(None, "the teacher's data folder, if it has moved")
    distill_alpha: Any = number(0.5, "the KL term's share of the loss", within(0, 1))
    distill_temperature: Any = number(1.0, "softens both distributions", within(open_low=True))


class Distill(Term):
    config = DistillConfig
    statistics = (Mean("distill_kl", bits=True, optional=True),)

    def __init__(self, cfg: DistillConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.teacher = Teacher(cfg.teacher_path, task, data=cfg.teacher_data)

    @staticmethod
    def has_weight(cfg: DistillConfig) -> bool:
        return cfg.distill_alpha > 0

    def __str__(self) -> str:
        return f"alpha {self.cfg.distill_alpha:g}, temperature {self.cfg.distill_temperature:g}"

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.teachers = self.teacher.models(model, step.sub_model)

    def weigh(self, terms: Terms, views: Views) -> Terms:
        alpha, temperature = self.cfg.distill_alpha, self.cfg.distill_temperature
        return replace(terms, teacher_weight=alpha, temperature=temperature)

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        return {"distill_kl": values["teacher_kl"] / terms.scored_views}

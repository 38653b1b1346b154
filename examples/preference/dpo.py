"""Direct preference optimisation (Rafailov et al., 2023), against a frozen reference model."""

from dataclasses import dataclass

import torch.nn.functional as F
from fairseq.criterions import register_criterion

from fairseq_ext.criterions import (
    Criterion,
    CriterionConfig,
    Model,
    Sample,
    Task,
    Teacher,
    Values,
    flag,
)

from .cpo import STATISTICS


@dataclass
class DpoConfig(CriterionConfig):
    dpo_beta: float = flag(0.1, "scales the margin")
    teacher_path: str = flag("", "the reference model's checkpoint")


@register_criterion("dpo", dataclass=DpoConfig)
class DpoCriterion(Criterion):
    statistics, communicates = STATISTICS, False

    def __init__(self, cfg: DpoConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.reference = Teacher(cfg.teacher_path, task)

    def compute(self, model: Model, sample: Sample) -> Values:
        (frozen,) = self.reference.models(model)
        before, now = (self.sentence_log_probs(x, sample, sample["pairs"]) for x in (frozen, model))
        margin = (now - before)[:, 0] - (now - before)[:, 1]
        loss = -F.logsigmoid(self.cfg.dpo_beta * margin)
        return {"loss": loss, "sample_size": len(loss), "margin": margin, "wins": margin > 0}

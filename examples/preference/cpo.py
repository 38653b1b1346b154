"""Contrastive preference optimisation (Xu et al., 2024)."""

from dataclasses import dataclass

import torch.nn.functional as F
from fairseq.criterions import register_criterion

from fairseq_ext.criterions import Criterion, CriterionConfig, Model, Sample, Values, flag
from fairseq_ext.metrics import Mean, Ratio

STATISTICS = (Mean("loss"), Mean("margin"), Ratio("preferred", "wins", "sample_size", scale=100))


@dataclass
class CpoConfig(CriterionConfig):
    cpo_beta: float = flag(0.1, "scales the log-probabilities' gap")


@register_criterion("cpo", dataclass=CpoConfig)
class CpoCriterion(Criterion):
    statistics, communicates = STATISTICS, False

    def compute(self, model: Model, sample: Sample) -> Values:
        chosen, rejected = self.sentence_log_probs(model, sample, sample["pairs"]).unbind(1)
        margin = chosen - rejected
        loss = -(F.logsigmoid(self.cfg.cpo_beta * margin) + chosen)
        return {"loss": loss, "sample_size": len(loss), "margin": margin, "wins": margin > 0}

"""A --user-dir package for preference training: CPO (Xu et al., 2024), on a fused head."""

from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from fairseq.criterions import register_criterion

from fairseq_ext.criterions import Criterion, CriterionConfig, Model, Sample
from fairseq_ext.functional import linear_cross_entropy
from fairseq_ext.metrics import Mean, Ratio

from . import task  # noqa: F401


@dataclass
class CpoConfig(CriterionConfig):
    cpo_beta: float = field(default=0.1, metadata={"help": "scales the log-probabilities' gap"})


@register_criterion("cpo", dataclass=CpoConfig)
class CpoCriterion(Criterion):
    communicates = False
    statistics = (
        Mean("loss"),
        Mean("margin"),
        Ratio("preferred", "wins", "sample_size", scale=100),
    )

    def compute(self, model: Model, sample: Sample) -> dict[str, Any]:
        head = self.head(model, sample)
        options: dict[str, Any] = {"ignore_index": self.padding_idx, "reduction": "none"}
        out = linear_cross_entropy(
            head.features, head.weight, head.host_target, bias=head.bias, **options
        )
        chosen, rejected = -out.loss.sum(1)[sample["pairs"].T]
        margin = chosen - rejected
        return {
            "loss": -(F.logsigmoid(self.cfg.cpo_beta * margin) + chosen).sum(),
            "sample_size": len(margin),
            "margin": margin,
            "wins": margin > 0,
        }

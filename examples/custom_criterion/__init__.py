"""A --user-dir package with a criterion of its own: focal loss (Lin et al., 2017) per token."""

from dataclasses import dataclass, field
from typing import Any

from fairseq.criterions import register_criterion

from fairseq_ext.criterions import Criterion, CriterionConfig
from fairseq_ext.functional import linear_cross_entropy
from fairseq_ext.metrics import Maximum, Mean, Ratio


@dataclass
class FocalConfig(CriterionConfig):
    focal_gamma: float = field(default=2.0, metadata={"help": "how much to favour hard tokens"})


@register_criterion("focal_translation", dataclass=FocalConfig)
class FocalCriterion(Criterion):
    statistics = (
        Mean("loss", bits=True),
        Ratio("accuracy", "correct", "sample_size", scale=100),
        Maximum("worst_nll"),
    )

    def compute(self, model: Any, sample: Any) -> dict[str, Any]:
        features, _ = model(**sample["net_input"], features_only=True)
        weight, pad = model.decoder.output_projection.weight, self.padding_idx
        out = linear_cross_entropy(
            features, weight, sample["target"], ignore_index=pad, reduction="none"
        )
        missed = -(-out.loss).expm1()
        loss = (missed.clamp(min=1e-12) ** self.cfg.focal_gamma * out.loss).sum()
        return {
            "loss": loss,
            "sample_size": out.count,
            "correct": out.correct,
            "worst_nll": out.loss,
        }

"""`fused_rdrop`: R-Drop (Liang et al., 2021), with the scale of fairseq's main branch."""

from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion

from ..functional import head_two_view_loss
from ..metrics import Mean
from ._base import Sample, Values
from ._flags import flag, within
from ._token_level import TokenLevelConfig, TokenLevelCriterion


@dataclass
class RDropConfig(TokenLevelConfig):
    rdrop_alpha: float = flag(0.0, "weight of the KL term; 0 skips the second pass", within())


@register_criterion("fused_rdrop", dataclass=RDropConfig)
class FusedRDropCriterion(TokenLevelCriterion):
    statistics = (*TokenLevelCriterion.statistics, Mean("rdrop_kl_loss", bits=True))

    def compute(self, model: Any, sample: Sample) -> Values:
        if not (model.training and self.cfg.rdrop_alpha):
            return self._cross_entropy_alone(model, sample)
        batch = self._run(model, sample, twins=True)
        result = head_two_view_loss(
            batch.head,
            batch.target,
            batch.options,
            kl_weight=self.cfg.rdrop_alpha / 2,
            scored_views=2,
        )
        return {**self._values(batch, result, views=2), "rdrop_kl_loss": result.kl / 2}

"""`fused_label_smoothed_cross_entropy`: a drop-in for fairseq's label-smoothed criterion."""

from typing import Any

from fairseq.criterions import register_criterion

from ..functional._cross_entropy import head_cross_entropy
from ._base import Sample, Values
from ._token_level import TokenLevelConfig, TokenLevelCriterion


# The stock class's name: the trainer keeps the optimiser state only if the name is unchanged.
@register_criterion("fused_label_smoothed_cross_entropy", dataclass=TokenLevelConfig)
class LabelSmoothedCrossEntropyCriterion(TokenLevelCriterion):
    def compute(self, model: Any, sample: Sample) -> Values:
        batch = self._run(model, sample)
        return self._values(batch, head_cross_entropy(batch.head, batch.target, batch.options))

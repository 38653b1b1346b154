"""`fused_masked_lm`: a drop-in for fairseq's `masked_lm`."""

from typing import Any

from fairseq.criterions import register_criterion

from ..adapters.heads import HeadReader
from ..metrics import Mean, Perplexity
from ._base import Sample, Values
from ._token_level import FusedConfig, FusedCriterion


# The stock class's name: the trainer keeps the optimiser state only if the name is unchanged.
@register_criterion("fused_masked_lm", dataclass=FusedConfig)
class MaskedLmLoss(FusedCriterion):
    statistics = (Mean("loss", bits=True), Perplexity(of="loss"))

    def __init__(self, cfg: FusedConfig, task: Any) -> None:
        super().__init__(cfg, task)
        self._read_heads = HeadReader(task, masked_lm=True)

    def compute(self, model: Any, sample: Sample, reduction: str = "sum") -> Values:
        head = self.head(model, sample)
        return {"loss": self._cross_entropy(head, reduction).loss, "sample_size": head.ntokens}

"""`fused_cross_entropy`: a drop-in for fairseq's `cross_entropy`."""

from dataclasses import dataclass
from typing import Any

from fairseq.criterions import cross_entropy as stock
from fairseq.criterions import register_criterion
from omegaconf import II

from ..metrics import Mean, Perplexity
from ._base import Sample, Values
from ._token_level import NLL, FusedConfig, FusedCriterion


@dataclass
class CrossEntropyConfig(FusedConfig):
    sentence_avg: bool = II("optimization.sentence_avg")


# The stock class's name: the trainer keeps the optimiser state only if the name is unchanged.
@register_criterion("fused_cross_entropy", dataclass=CrossEntropyConfig)
class CrossEntropyCriterion(FusedCriterion):
    # The first perplexity that has its value is the one logged.
    statistics = (Mean("loss", bits=True), NLL, Perplexity(), Perplexity(of="loss"))

    compute_loss = stock.CrossEntropyCriterion.compute_loss

    def compute(self, model: Any, sample: Sample, reduction: str = "sum") -> Values:
        if type(self).compute_loss is stock.CrossEntropyCriterion.compute_loss:
            head = self.head(model, sample)
            loss, tokens = self._cross_entropy(head, reduction).loss, head.ntokens
        else:
            output, tokens = model(**sample["net_input"]), sample["ntokens"]
            loss, _ = self.compute_loss(model, output, sample, reduce=reduction == "sum")
        if not self.cfg.sentence_avg:
            return {"loss": loss, "sample_size": tokens}
        sentences = len(sample["target"])
        return {"loss": loss, "sample_size": sentences, "nll_loss": loss, "scored_tokens": tokens}

"""Stock's criterion with a cap on the logits, for which deferred ones have to be built."""

from typing import Any

from fairseq.criterions import label_smoothed_cross_entropy as stock
from fairseq.criterions import register_criterion

_CONFIG = stock.LabelSmoothedCrossEntropyCriterionConfig


@register_criterion("capped_label_smoothed_cross_entropy", dataclass=_CONFIG)
class Capped(stock.LabelSmoothedCrossEntropyCriterion):
    def get_lprobs_and_target(self, model: Any, net_output: Any, sample: Any) -> Any:
        return super().get_lprobs_and_target(model, (net_output[0].clamp(max=30), None), sample)

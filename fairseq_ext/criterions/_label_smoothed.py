"""`fused_label_smoothed_cross_entropy`: a drop-in for fairseq's label-smoothed criterion."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fairseq.criterions import register_criterion

from ..functional import drop_worst, head_cross_entropy
from ._base import Sample, Values
from ._flags import flag, within
from ._token_level import Batch, TokenLevelConfig, TokenLevelCriterion


@dataclass
class LabelSmoothedConfig(TokenLevelConfig):
    drop_worst_ratio: float = flag(
        0.0,
        "share of each batch's tokens to drop, highest loss first",
        within(0, 1, open_high=True),
    )
    drop_worst_after: int = flag(0, "drop once the update count is greater than this", within())
    subtract_target_entropy: bool = flag(False, "report the loss as a KL divergence")


def _target_entropy(batch: Batch) -> float:
    on, off = batch.options.target_weights(batch.head.width)
    return -sum(mass * math.log(each) for mass, each in ((on, on), (1 - on, off)) if each)


# The stock class's name: the trainer keeps the optimiser state only if the name is unchanged.
@register_criterion("fused_label_smoothed_cross_entropy", dataclass=LabelSmoothedConfig)
class LabelSmoothedCrossEntropyCriterion(TokenLevelCriterion):
    def compute(self, model: Any, sample: Sample) -> Values:
        cfg, batch = self.cfg, self._run(model, sample)
        dropping = (
            cfg.drop_worst_ratio
            and model.training
            and self.num_updates(model) > cfg.drop_worst_after
        )
        options = replace(batch.options, reduction="none") if dropping else batch.options
        result = head_cross_entropy(batch.head, batch.target, options)
        values, live = self._values(batch, result), batch.target != self.padding_idx
        if cfg.subtract_target_entropy:
            tokens = live if options.reduction == "none" else result.count
            values["loss"] = result.loss - _target_entropy(batch) * tokens.to(result.loss.dtype)
        if dropping:
            kept = drop_worst(values["loss"][live], cfg.drop_worst_ratio)
            values.update(loss=kept, sample_size=len(kept))
        return values

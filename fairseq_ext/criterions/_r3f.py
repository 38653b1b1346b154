"""`label_smoothed_cross_entropy_r3f`: R3F (Aghajanyan et al., 2020) for sequence generation."""

from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion

from ..functional import linear_two_view_loss
from ..metrics import Mean
from ._base import Sample, Values
from ._flags import choice, flag
from ._noise import NoiseConfig, noise_source
from ._token_level import TokenLevelConfig, TokenLevelCriterion


@dataclass
class R3FConfig(TokenLevelConfig, NoiseConfig):
    r3f_include_padding: bool = flag(False, "count the KL at padding too, as the original does")
    r3f_normalize: str = choice(("batch", "token"), "the scale of the KL term")


@register_criterion("label_smoothed_cross_entropy_r3f", dataclass=R3FConfig)
class LabelSmoothedCrossEntropyR3FCriterion(TokenLevelCriterion):
    statistics = (*TokenLevelCriterion.statistics, Mean("symm_kl"))

    def compute(self, model: Any, sample: Sample, reduction: str = "sum") -> Values:
        cfg = self.cfg
        if not (model.training and cfg.r3f_lambda):
            return super().compute(model, sample, reduction)
        noise = noise_source(cfg, self.num_updates(model), self._position.micro_batch)
        head, noised = self.twin_heads(
            model, sample, ignore_prefix_size=cfg.ignore_prefix_size, noise=noise
        )
        per_sentence = self._sample_size(sample, head) / len(sample["target"])
        scale = per_sentence if cfg.r3f_normalize == "batch" else 1.0
        result = linear_two_view_loss(
            head.features,
            noised.features,
            head.weight,
            head.target,
            bias=head.bias,
            kl_weight=cfg.r3f_lambda * scale,
            kl_on_ignored=cfg.r3f_include_padding,
            reduction=reduction,
            **self._options,
        )
        return {**self._values(sample, head, result), "symm_kl": result.kl * scale}

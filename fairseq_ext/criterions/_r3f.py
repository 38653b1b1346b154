"""`label_smoothed_cross_entropy_r3f`: R3F (Aghajanyan et al., 2020) for sequence generation."""

from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion

from ..adapters.views import noised_twins
from ..functional import head_two_view_loss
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

    def compute(self, model: Any, sample: Sample) -> Values:
        if not (model.training and self.cfg.r3f_lambda):
            return self._cross_entropy_alone(model, sample)

        sentences = len(sample["target"])
        noise = noise_source(self.cfg, self.num_updates(model), self._position.micro_batch)
        with noised_twins(model, sentences, noise):
            batch = self._run(model, sample, twins=True)
        scale = batch.sample_size / sentences if self.cfg.r3f_normalize == "batch" else 1.0
        result = head_two_view_loss(
            batch.head,
            batch.target,
            batch.options,
            kl_weight=self.cfg.r3f_lambda * scale,
            kl_on_ignored=self.cfg.r3f_include_padding,
        )
        return {**self._values(batch, result), "symm_kl": result.kl * scale}

"""The criterions that are a likelihood and its default terms.

The trainer keeps a run's optimiser state only if the criterion's class name is unchanged. So a
drop-in has the stock class's name, and no class here may be renamed.
"""

from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion

from . import likelihoods
from .likelihoods import ClassesConfig, SmoothedConfig, loss_terms


@register_criterion("fused_cross_entropy", dataclass=likelihoods.TokensConfig)
class CrossEntropyCriterion(likelihoods.StockCrossEntropy):
    pass


@register_criterion("fused_label_smoothed_cross_entropy", dataclass=SmoothedConfig)
class LabelSmoothedCrossEntropyCriterion(likelihoods.StockLabelSmoothed):
    pass


@register_criterion(
    "fused_label_smoothed_cross_entropy_with_alignment", dataclass=likelihoods.AlignmentConfig
)
class LabelSmoothedCrossEntropyCriterionWithAlignment(likelihoods.TokensWithAlignment):
    pass


@register_criterion(
    "fused_label_smoothed_cross_entropy_with_ctc", dataclass=likelihoods.JointCtcConfig
)
class LabelSmoothedCrossEntropyWithCtcCriterion(likelihoods.TokensWithCtc):
    pass


@register_criterion("fused_masked_lm", dataclass=likelihoods.MaskedLmConfig)
class MaskedLmLoss(likelihoods.MaskedLm):
    pass


@register_criterion("fused_ctc", dataclass=likelihoods.CtcConfig)
class CtcCriterion(likelihoods.Ctc):
    pass


@dataclass
class R3FPreset(SmoothedConfig):
    loss_terms: Any = loss_terms("r3f")


@register_criterion("label_smoothed_cross_entropy_r3f", dataclass=R3FPreset)
class LabelSmoothedCrossEntropyR3FCriterion(likelihoods.SmoothedTokens):
    pass


@dataclass
class RDropPreset(SmoothedConfig):
    loss_terms: Any = loss_terms("rdrop")


@register_criterion("fused_rdrop", dataclass=RDropPreset)
class FusedRDropCriterion(likelihoods.SmoothedTokens):
    pass


@dataclass
class DistillationPreset(SmoothedConfig):
    loss_terms: Any = loss_terms("distill")


@register_criterion("fused_distillation", dataclass=DistillationPreset)
class FusedDistillationCriterion(likelihoods.SmoothedTokens):
    pass


@dataclass
class SentencePredictionPreset(ClassesConfig):
    loss_terms: Any = loss_terms("r3f")


@register_criterion("sentence_prediction_r3f", dataclass=SentencePredictionPreset)
class SentencePredictionCriterion(likelihoods.Classes):
    pass

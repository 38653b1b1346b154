"""The criterions that are a likelihood and its default terms."""

from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion

from .._likelihood import loss_terms
from ..likelihoods.attention import AlignmentConfig, TokensWithAlignment
from ..likelihoods.classes import Classes, ClassesConfig
from ..likelihoods.ctc import Ctc, CtcConfig
from ..likelihoods.joint_ctc import JointCtcConfig, TokensWithCtc
from ..likelihoods.stock_methods import StockCrossEntropy, StockLabelSmoothed
from ..likelihoods.tokens import (
    CrossEntropyConfig,
    MaskedLmConfig,
    TokenConfig,
    TokenCriterion,
    Tokens,
)


@register_criterion("fused_cross_entropy", dataclass=CrossEntropyConfig)
class CrossEntropyCriterion(StockCrossEntropy):
    pass


@register_criterion("fused_label_smoothed_cross_entropy", dataclass=TokenConfig)
class LabelSmoothedCrossEntropyCriterion(StockLabelSmoothed):
    pass


@register_criterion("fused_label_smoothed_cross_entropy_with_alignment", dataclass=AlignmentConfig)
class LabelSmoothedCrossEntropyCriterionWithAlignment(TokensWithAlignment):
    pass


@register_criterion("fused_label_smoothed_cross_entropy_with_ctc", dataclass=JointCtcConfig)
class LabelSmoothedCrossEntropyWithCtcCriterion(TokensWithCtc):
    pass


@register_criterion("fused_masked_lm", dataclass=MaskedLmConfig)
class MaskedLmLoss(Tokens):
    first_output = True


@register_criterion("fused_ctc", dataclass=CtcConfig)
class CtcCriterion(Ctc):
    pass


@dataclass
class R3FPreset(TokenConfig):
    loss_terms: Any = loss_terms("r3f")


@register_criterion("label_smoothed_cross_entropy_r3f", dataclass=R3FPreset)
class LabelSmoothedCrossEntropyR3FCriterion(TokenCriterion):
    pass


@dataclass
class RDropPreset(TokenConfig):
    loss_terms: Any = loss_terms("rdrop")


@register_criterion("fused_rdrop", dataclass=RDropPreset)
class FusedRDropCriterion(TokenCriterion):
    pass


@dataclass
class DistillationPreset(TokenConfig):
    loss_terms: Any = loss_terms("distill")


@register_criterion("fused_distillation", dataclass=DistillationPreset)
class FusedDistillationCriterion(TokenCriterion):
    pass


@dataclass
class SentencePredictionPreset(ClassesConfig):
    loss_terms: Any = loss_terms("r3f")


@register_criterion("sentence_prediction_r3f", dataclass=SentencePredictionPreset)
class SentencePredictionCriterion(Classes):
    pass

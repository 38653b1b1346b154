"""The registered criterions, and the base on which to write more."""

from . import (  # noqa: F401
    _contrastive,
    _distillation,
    _label_smoothed,
    _r3f,
    _rdrop,
    _sentence_prediction,
    _weighted_model_loss,
)
from ._base import Criterion, CriterionConfig

__all__ = ["Criterion", "CriterionConfig"]

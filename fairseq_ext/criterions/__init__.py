"""The registered criterions, and the base on which to write more."""

from . import _contrastive, _label_smoothed, _r3f, _sentence_prediction, _weighted_model_loss  # noqa: F401
from ._base import Criterion, CriterionConfig

__all__ = ["Criterion", "CriterionConfig"]

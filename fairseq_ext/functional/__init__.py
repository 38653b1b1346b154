"""Losses that never build the tokens × vocabulary matrix. They need torch, and not fairseq.

`__all__` is public. The other names here are for the rest of this project.
"""

# ruff: noqa: F401
from ._contrastive import ContrastiveOutput, contrastive_loss, siglip_loss
from ._cross_entropy import cross_entropy, linear_cross_entropy
from ._custom import linear_loss
from ._distillation import linear_distillation_loss
from ._divergence import linear_two_view_loss, symmetric_kl
from ._drop_worst import drop_worst
from ._engine import (
    BACKENDS,
    Head,
    LossOutput,
    TwoViewOutput,
    check_choice,
    check_range,
    not_compiled,
    triton_obstacle,
)
from ._log_probs import LOG_PROBS, LogProbs
from ._parallel import ALONE, VocabShard
from ._vocab_parallel import VocabParallelCrossEntropy

__all__ = [
    "LOG_PROBS",
    "ContrastiveOutput",
    "LossOutput",
    "TwoViewOutput",
    "VocabParallelCrossEntropy",
    "VocabShard",
    "contrastive_loss",
    "cross_entropy",
    "drop_worst",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_loss",
    "linear_two_view_loss",
    "siglip_loss",
    "symmetric_kl",
]

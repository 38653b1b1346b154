"""Losses that never build the tokens × vocabulary matrix. They need torch, and not fairseq.

`__all__` is public. The other names here are for the rest of this project.
"""

# ruff: noqa: F401
from ._contrastive import ContrastiveOutput, contrastive_loss, siglip_loss
from ._cross_entropy import cross_entropy, head_cross_entropy, linear_cross_entropy
from ._distillation import head_distillation_loss
from ._divergence import head_two_view_loss, linear_two_view_loss, symmetric_kl
from ._drop_worst import drop_worst
from ._engine import (
    BACKENDS,
    Head,
    LossOutput,
    Options,
    TwoViewOutput,
    check_choice,
    check_range,
    not_compiled,
    triton_obstacle,
)
from ._parallel import ALONE, VocabShard
from ._vocab_parallel import VocabParallelCrossEntropy

__all__ = [
    "ContrastiveOutput",
    "LossOutput",
    "TwoViewOutput",
    "VocabParallelCrossEntropy",
    "VocabShard",
    "contrastive_loss",
    "cross_entropy",
    "drop_worst",
    "linear_cross_entropy",
    "linear_two_view_loss",
    "siglip_loss",
    "symmetric_kl",
]

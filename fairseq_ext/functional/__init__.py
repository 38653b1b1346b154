"""Losses that never build the tokens × vocabulary matrix. They need torch, and not fairseq."""

from ._cross_entropy import cross_entropy, linear_cross_entropy
from ._divergence import linear_two_view_loss, symmetric_kl
from ._selection import drop_worst
from ._shard import VocabShard
from ._token_loss import LossOutput, TwoViewOutput

__all__ = [
    "LossOutput",
    "TwoViewOutput",
    "VocabShard",
    "cross_entropy",
    "drop_worst",
    "linear_cross_entropy",
    "linear_two_view_loss",
    "symmetric_kl",
]

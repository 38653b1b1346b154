"""Losses that never build the tokens × vocabulary matrix. They need torch, and not fairseq."""

from ._contrastive import ContrastiveOutput, contrastive_loss, siglip_loss
from ._cross_entropy import cross_entropy, linear_cross_entropy
from ._divergence import linear_two_view_loss, symmetric_kl
from ._selection import drop_worst
from ._shard import VocabShard
from ._token_loss import LossOutput, TwoViewOutput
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

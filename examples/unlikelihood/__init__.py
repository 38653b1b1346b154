"""Unlikelihood training (Welleck et al., 2019): a term that discourages repeating a token."""

import torch
from torch import Tensor

from fairseq_ext.criterions import Batch, Rows, register_term


def earlier_tokens(batch: Batch) -> Tensor:
    """`[B, T, T]`: the targets before each position, and its own in the other places."""
    target = batch.sample["target"]
    earlier = target.new_ones(target.shape[1], target.shape[1], dtype=torch.bool).tril(-1)
    return torch.where(earlier, target[:, None, :], target[:, :, None])


@register_term("unlikelihood", inputs=earlier_tokens)
def unlikelihood(rows: Rows) -> Tensor:
    tokens = rows.inputs.sort(-1).values
    counted = (tokens != rows.target[:, None]) & (tokens.diff(prepend=tokens[:, :1] - 1) > 0)
    p = (rows.logits.gather(1, tokens) - rows.logits.logsumexp(-1, keepdim=True)).exp()
    return -((1 - p).clamp(min=1e-5).log() * counted).sum(-1)

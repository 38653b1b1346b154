"""A contrastive term: a source's encoder states must pick its own target out of the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.criterions import Batch, States, register_term

TEMPERATURE = 0.1


@register_term("encoder_contrastive", on="batch")
def encoder_contrastive(batch: Batch) -> Tensor:
    target, embed = batch.sample["target"], batch.model.decoder.embed_tokens
    sources = F.normalize(batch.encoder_states.mean())
    targets = F.normalize(States(embed(target), target == embed.padding_idx).mean())
    own = torch.arange(len(target), device=target.device)
    return F.cross_entropy(sources @ targets.T / TEMPERATURE, own, reduction="none")

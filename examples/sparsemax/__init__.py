"""The sparsemax loss (Martins and Astudillo, 2016), in place of the cross-entropy."""

import torch
from fairseq.criterions import register_criterion
from torch import Tensor

from fairseq_ext.criterions import Rows, TokenCriterion


@register_criterion("sparsemax")
class SparsemaxCriterion(TokenCriterion):
    def token_loss(self, rows: Rows) -> Tensor:
        z = rows.logits - rows.logits.gather(1, rows.target[:, None])
        with torch.no_grad():  # the loss is stationary in p
            ranks = torch.arange(1, z.shape[1] + 1, device=z.device)
            threshold = ((z.sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, True)
            p = (z - threshold).clamp(min=0)
        return (p * z).sum(-1) + (1 - p.square().sum(-1)) / 2

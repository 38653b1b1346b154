"""A --user-dir with criterions that know nothing of this package."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions import label_smoothed_cross_entropy as stock
from fairseq.criterions import register_criterion
from torch import Tensor


@register_criterion("foreign", dataclass=stock.LabelSmoothedCrossEntropyCriterionConfig)
class Foreign(stock.LabelSmoothedCrossEntropyCriterion):
    """Stock's code, under a name for which there is no drop-in."""


@dataclass
class PlainR3FConfig(stock.LabelSmoothedCrossEntropyCriterionConfig):
    eps: float = 1e-5
    r3f_lambda: float = 1.0


def _kl(logits: Tensor, of: Tensor) -> Tensor:
    log_probs = F.log_softmax(logits, -1, dtype=torch.float32)
    return F.kl_div(log_probs, F.softmax(of, -1, dtype=torch.float32), reduction="sum")


@register_criterion("plain_r3f", dataclass=PlainR3FConfig)
class PlainR3F(stock.LabelSmoothedCrossEntropyCriterion):
    """The formula of fairseq's examples/rxf, which today's fairseq cannot run.

    The original draws its noise on the host. Here the device does, which is faster.
    """

    def __init__(self, task: Any, label_smoothing: float, eps: float, r3f_lambda: float) -> None:
        super().__init__(task, False, label_smoothing)
        self.noise, self.r3f_lambda = eps, r3f_lambda

    def forward(self, model: Any, sample: Any, reduce: bool = True) -> tuple[Tensor, int, Any]:
        inputs, size = sample["net_input"], sample["ntokens"]
        clean = model(**inputs)
        loss, nll_loss = self.compute_loss(model, clean, sample)
        embeddings = model.encoder.embed_tokens(inputs["src_tokens"])
        noised = embeddings + torch.empty_like(embeddings).normal_(std=self.noise)
        encoded = model.encoder(inputs["src_tokens"], token_embeddings=noised)
        logits = model.decoder(inputs["prev_output_tokens"], encoded)[0]
        kl = (_kl(logits, clean[0]) + _kl(clean[0], logits)) / len(logits)
        loss = loss + self.r3f_lambda * size * kl
        sums = {"loss": loss.data, "nll_loss": nll_loss.data, "nsentences": len(logits)}
        return loss, size, {**sums, "ntokens": size, "sample_size": size}

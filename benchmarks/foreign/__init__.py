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


def symmetric_kl(noised: Tensor, clean: Tensor) -> Tensor:
    return (_kl(noised, clean) + _kl(clean, noised)) / len(noised)


def masked_kl(logits: Tensor, padding: Tensor) -> Tensor:
    """R-Drop's, between the two halves of a batch."""
    log_p, log_q = F.log_softmax(logits, -1, dtype=torch.float32).chunk(2)
    p, q = F.softmax(logits, -1, dtype=torch.float32).chunk(2)
    both = F.kl_div(log_p, q, reduction="none"), F.kl_div(log_q, p, reduction="none")
    return (both[0].masked_fill_(padding, 0).sum() + both[1].masked_fill_(padding, 0).sum()) / 2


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
        loss = loss + self.r3f_lambda * size * symmetric_kl(logits, clean[0])
        sums = {"loss": loss.data, "nll_loss": nll_loss.data, "nsentences": len(logits)}
        return loss, size, {**sums, "ntokens": size, "sample_size": size}


@register_criterion("plain_rdrop", dataclass=stock.LabelSmoothedCrossEntropyCriterionConfig)
class PlainRDrop(stock.LabelSmoothedCrossEntropyCriterion):
    """R-Drop (Liang et al., 2021): one pass of the batch twice over, and a KL off the padding."""

    def forward(self, model: Any, sample: Any, reduce: bool = True) -> tuple[Tensor, int, Any]:
        inputs = {name: torch.cat([x, x]) for name, x in sample["net_input"].items()}
        output, target, size = model(**inputs), sample["target"], sample["ntokens"]
        loss, nll_loss = self.compute_loss(model, output, {"target": torch.cat([target, target])})
        loss = loss + 5 * masked_kl(output[0], target[..., None] == self.padding_idx)
        sums = {"loss": loss.data, "nll_loss": nll_loss.data, "nsentences": len(target)}
        return loss, size, {**sums, "ntokens": size, "sample_size": size}

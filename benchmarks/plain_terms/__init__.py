"""A --user-dir with R3F and distillation as their formulas read: a pass each, and whole logits.

Only the noise and the loading of the teacher are ours.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from fairseq.dataclass import FairseqDataclass

from fairseq_ext.criterions import Criterion, Noise, Step, Teacher


@dataclass
class PlainConfig(FairseqDataclass):
    label_smoothing: float = 0.0
    eps: float = 1e-5
    r3f_lambda: float = 1.0
    teacher_path: str = ""
    distill_alpha: float = 0.5
    distill_temperature: float = 1.0


@register_criterion("plain_terms", dataclass=PlainConfig)
class PlainTerms(FairseqCriterion):
    def __init__(self, cfg: PlainConfig, task: Any) -> None:
        super().__init__(task)
        self.cfg = cfg
        self.teacher = Teacher(cfg.teacher_path, task) if cfg.teacher_path else None

    def forward(self, model: Any, sample: Any, reduce: bool = True) -> tuple[Any, int, Any]:
        cfg, inputs, target = self.cfg, sample["net_input"], sample["target"]
        size, live = sample["ntokens"], target != self.padding_idx
        clean = model.encoder.embed_tokens(inputs["src_tokens"])
        noise = Noise(Step(Criterion.num_updates(model)), cfg.eps)(clean)

        def logits(embeddings: Any) -> Any:
            encoded = model.encoder(inputs["src_tokens"], token_embeddings=embeddings)
            return model.decoder(inputs["prev_output_tokens"], encoded)[0].float()

        first = logits(clean)
        p = first.log_softmax(-1)
        loss, nll = label_smoothed_nll_loss(p, target, cfg.label_smoothing, self.padding_idx)
        if model.training and self.teacher is not None:
            alpha, temperature = cfg.distill_alpha, cfg.distill_temperature
            with torch.no_grad():
                (teacher,) = self.teacher.models(model)
                t = (teacher(**inputs)[0].float() / temperature).log_softmax(-1)
            soft = (t.exp() * (t - (first / temperature).log_softmax(-1))).sum(-1)[live].sum()
            loss = (1 - alpha) * loss + alpha * temperature**2 * soft
        if model.training:
            q = logits(clean + noise).log_softmax(-1)
            kl = ((p.exp() - q.exp()) * (p - q)).sum(-1)[live].sum()
            loss = loss + cfg.r3f_lambda * kl / len(target) * size
        sums = {"loss": loss.item(), "nll_loss": nll.item()}
        return loss, size, {**sums, "ntokens": size, "nsentences": len(target)}

    @staticmethod
    def reduce_metrics(logging_outputs: list[Any]) -> None:
        size = sum(log["ntokens"] for log in logging_outputs)
        for key in ("loss", "nll_loss"):
            total = sum(log[key] for log in logging_outputs)
            metrics.log_scalar(key, total / size / math.log(2), size, round=3)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True

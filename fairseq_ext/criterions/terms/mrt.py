"""Minimum risk (Shen et al., 2016): the model's samples should be close to the reference."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...functional import to_device
from ...metrics import Bleu, Chrf, Mean
from .._base import Values
from .._batch import Batch, Total
from .._flags import choice, flag, number, within
from .._likelihood import Likelihood
from .._registry import register_term
from .._term import Term


@dataclass
class MrtConfig:
    mrt_samples: int = flag(8, "translations to draw for each source", within(2))
    mrt_alpha: Any = number(1.0, "sharpens the candidates' distribution", within(open_low=True))
    mrt_metric: Any = choice(("chrf", "bleu"), "what a candidate's cost comes from")


@register_term("mrt", dataclass=MrtConfig)
class MinimumRisk(Term):
    statistics = (Mean("risk", per="nsentences", digits=4, optional=True),)
    communicates, dynamic_graph = False, True

    def __str__(self) -> str:
        cfg = self.cfg
        return f"{cfg.mrt_samples} samples, alpha {cfg.mrt_alpha:g}, {cfg.mrt_metric}"

    @staticmethod
    def text_flags(cfg: MrtConfig) -> list[str]:
        return ["generation_post_process", *(["bleu_tokenize"] if cfg.mrt_metric == "bleu" else [])]

    def check(self, criterion: Likelihood) -> None:
        if not hasattr(criterion.cfg, "bleu_tokenize"):
            raise ValueError(
                "--loss-terms mrt needs a decoder that generates, under a criterion such as "
                "fused_label_smoothed_cross_entropy; leave it out"
            )
        bleu = Bleu("bleu", tokenize=criterion.cfg.bleu_tokenize)
        self._metric = bleu if self.cfg.mrt_metric == "bleu" else Chrf("chrf")
        # In a tuple, or the criterion would become a part of its own term.
        self._owner = (criterion,)

    def loss(self, batch: Batch) -> Total:
        (criterion,), model, sample = self._owner, batch.model, batch.sample
        drawn = criterion.sample_sentences(model, sample, self.cfg.mrt_samples)
        # Before the scoring is queued on a GPU, since reading the tokens waits for it.
        references, texts = criterion.texts(model, sample), criterion.texts(model, sample, drawn)
        languages = criterion.languages(model, sample) if self.cfg.mrt_metric == "bleu" else []
        log_probs = criterion.sentence_log_probs(model, sample, drawn)
        scores = self._metric.sentence_scores(
            [text for own in texts for text in own],
            [reference for reference in references for _ in range(drawn.shape[1])],
            [language for language in languages for _ in range(drawn.shape[1])],
        )
        cost = to_device(1 - torch.tensor(scores, device="cpu") / 100, log_probs.device)
        cost = cost.to(log_probs).view_as(log_probs)
        risk = ((self.cfg.mrt_alpha * log_probs).softmax(1) * cost).sum(1)
        head = batch.heads[0]
        tokens = (head.target != criterion.padding_idx).reshape(len(risk), -1).sum(1)
        share = 1 if criterion.cfg.sentence_avg else tokens
        return Total(batch.total(risk * share).weighted, risk.detach().sum())

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"risk": total}

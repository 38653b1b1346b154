"""Tokens, with the flags and the log of fairseq's `label_smoothed_cross_entropy`."""

import math
from dataclasses import dataclass
from typing import Any

from ...functional import LOG_PROBS, ObjectiveOutput, Terms
from ...metrics import Mean, Perplexity, Ratio
from .. import Head, Model, Sample, Task
from .._flags import SmoothingConfig, flag, within
from ..terms import Passes, Values, Views
from .likelihood import with_terms
from .tokens import NLL, Tokens, TokensConfig, nll_loss

BESIDE_THE_LOSS = (
    NLL,
    Perplexity(),
    Mean("total", per=None, optional=True),
    Mean("n_correct", per=None, optional=True),
    Ratio("accuracy", "n_correct", "total", scale=100, optional=True),
)


@dataclass
class SmoothedConfig(TokensConfig, SmoothingConfig):
    z_loss: float = flag(0.0, "weight of the squared log-normaliser", within())
    report_accuracy: bool = flag(False, "log token accuracy")
    ignore_prefix_size: int = flag(0, "leave out the first N target tokens", within())
    subtract_target_entropy: bool = flag(False, "report the loss as a KL divergence")


def mass_of_others(cfg: Any, smoothing: float, vocab_size: int) -> float:
    """What the smoothed target gives all the other classes together: fairseq's epsilon."""
    return smoothing * (1 if cfg.smooth_over == "others" else 1 - 1 / vocab_size)


def _target_entropy(cfg: SmoothedConfig, vocab_size: int) -> float:
    others = mass_of_others(cfg, cfg.label_smoothing, vocab_size)
    parts = ((1 - others, 1), (others, vocab_size - 1))
    return -sum(mass * math.log(mass / classes) for mass, classes in parts if mass)


class SmoothedTokens(Tokens):
    statistics = with_terms(Mean("loss", bits=True), *BESIDE_THE_LOSS)

    def __init__(self, cfg: SmoothedConfig, task: Task) -> None:
        super().__init__(cfg, task)
        logits = None if cfg.z_loss else False
        self.head_options.update(ignore_prefix_size=cfg.ignore_prefix_size, logits=logits)
        self.loss_options.update(
            label_smoothing=cfg.label_smoothing, smooth_over=cfg.smooth_over, z_loss=cfg.z_loss
        )

    def run(self, model: Model, sample: Sample, passes: Passes) -> Views:
        views = super().run(model, sample, passes)
        if self.cfg.z_loss and views.scores[0].weight is LOG_PROBS:
            raise ValueError(
                "--z-loss needs a model whose probabilities are a softmax; this one normalises in "
                "its own way, so set --z-loss 0"
            )
        return views

    def describe(self, sample: Sample, head: Head, result: ObjectiveOutput, terms: Terms) -> Values:
        cfg, loss = self.cfg, result.loss
        ntokens = head.ntokens if cfg.ignore_prefix_size else sample["ntokens"]
        values = nll_loss(result, terms, head.ntokens, ntokens)
        if cfg.report_accuracy:
            values.update(n_correct=result.correct, total=result.count * terms.scored_views)
        if cfg.subtract_target_entropy:
            share = (1 - terms.teacher_weight) * terms.scored_views
            kept = result.weight_by_position()
            entropy = share * _target_entropy(cfg, head.vocab_size)
            values["loss"] = loss - entropy * (kept if loss.dim() else kept.sum())
        return values

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        values = super().compute_unreduced(model, sample)
        # The stock criterion's shape.
        return {**values, "loss": values["loss"][:, None]}

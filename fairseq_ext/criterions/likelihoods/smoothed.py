"""Tokens, with the flags and the log of fairseq's `label_smoothed_cross_entropy`."""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...functional import LOG_PROBS, ObjectiveOutput
from ...metrics import Mean, Perplexity, Ratio, Statistic
from .. import Batch, Model, Plan, Rows, Sample, SmoothingConfig, Task, Values, flag, within
from .tokens import NLL, CrossEntropyConfig, Tokens, nll_loss

BESIDE_THE_LOSS = (
    NLL,
    Perplexity(),
    Mean("total", per=None, optional=True),
    Mean("n_correct", per=None, optional=True, maximize=True),
    Ratio("accuracy", "n_correct", "total", scale=100, optional=True, maximize=True),
)


@dataclass
class TokenConfig(CrossEntropyConfig, SmoothingConfig):
    z_loss: float = flag(0.0, "weight of the squared log-normaliser", within())
    report_accuracy: bool = flag(False, "log token accuracy")
    ignore_prefix_size: int = flag(0, "leave out the first N target tokens", within())
    subtract_target_entropy: bool = flag(False, "report the loss as a KL divergence")


def mass_of_others(cfg: Any, smoothing: float, vocab_size: int) -> float:
    """What the smoothed target gives all the other classes together: fairseq's epsilon."""
    return smoothing * (1 if cfg.smooth_over == "others" else 1 - 1 / vocab_size)


def _target_entropy(cfg: TokenConfig, vocab_size: int) -> float:
    others = mass_of_others(cfg, cfg.label_smoothing, vocab_size)
    parts = ((1 - others, 1), (others, vocab_size - 1))
    return -sum(mass * math.log(mass / classes) for mass, classes in parts if mass)


class TokenCriterion(Tokens):
    """Label-smoothed cross-entropy, with every shared flag and term. Override `token_loss`."""

    config = TokenConfig
    statistics: tuple[Statistic, ...] = (Mean("loss", bits=True), *BESIDE_THE_LOSS)

    def __init__(self, cfg: TokenConfig, task: Task) -> None:
        super().__init__(cfg, task)
        # The cross-entropy has a closed form and kernels, so it never goes through the method.
        own = type(self).token_loss is not TokenCriterion.token_loss
        logits = None if cfg.z_loss or own else False
        self._reports_accuracy, self._as_kl = cfg.report_accuracy, cfg.subtract_target_entropy
        self.head_options.update(ignore_prefix_size=cfg.ignore_prefix_size, logits=logits)
        self.loss_options.update(
            label_smoothing=cfg.label_smoothing,
            smooth_over=cfg.smooth_over,
            z_loss=cfg.z_loss,
            token_loss=self.token_loss if own else None,
        )

    def token_loss(self, rows: Rows) -> Tensor:
        """`[n]` losses, before smoothing. The rules of a `RowLoss` hold for it."""
        return F.cross_entropy(rows.logits, rows.target, reduction="none")

    def run(self, plan: Plan) -> Batch:
        batch = super().run(plan)
        if self.loss_options["z_loss"] and batch.heads[0].weight is LOG_PROBS:
            raise ValueError(
                "--z-loss needs a model whose probabilities are a softmax; this one normalises in "
                "its own way, so set --z-loss 0"
            )
        return batch

    def stock_log(self, batch: Batch, result: ObjectiveOutput) -> Values:
        cfg, head, plan, loss = self.cfg, batch.heads[0], batch.plan, result.loss
        has_prefix = self.head_options["ignore_prefix_size"]
        ntokens = head.ntokens if has_prefix else batch.sample["ntokens"]
        values = nll_loss(batch, result, ntokens)
        if self._reports_accuracy:
            values.update(n_correct=result.correct, total=result.count * plan.scored_views)
        if self._as_kl:
            kept = result.weight_by_position()
            share = plan.likelihood_share * plan.scored_views
            entropy = share * _target_entropy(cfg, head.vocab_size)
            values["loss"] = loss - entropy * (kept if loss.dim() else kept.sum())
        return values

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        values = super().compute_unreduced(model, sample)
        # The stock criterion's shape.
        return {**values, "loss": values["loss"][:, None]}

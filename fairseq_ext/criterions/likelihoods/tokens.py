"""A cross-entropy per target token, with the flags and the logs of fairseq's three."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from omegaconf import II
from torch import Tensor

from ...adapters.heads import Head, Plan
from ...adapters.model import check_vocabulary
from ...adapters.protocols import Model, Sample, Task
from ...functional import LOG_PROBS, Rows
from ...metrics import Mean, Perplexity, Ratio, Statistic
from .._base import Values
from .._batch import Batch, FusedLoss
from .._flags import SmoothingConfig, flag, within
from .._likelihood import Likelihood, LikelihoodConfig
from .._sentences import GenerationConfig

NLL = Mean("nll_loss", per="ntokens", bits=True, optional=True)
BESIDE_THE_LOSS = (
    NLL,
    Perplexity(),
    Mean("total", per=None, optional=True),
    Mean("n_correct", per=None, optional=True, maximize=True),
    Ratio("accuracy", "n_correct", "total", scale=100, optional=True, maximize=True),
)


@dataclass
class DropWorstConfig(LikelihoodConfig):
    drop_worst_ratio: float = flag(
        0.0,
        "share of each batch's tokens to drop, highest loss first",
        within(0, 1, open_high=True),
    )
    drop_worst_after: int = flag(
        0, "drop once the update count is greater than this", within(), needs="drop_worst_ratio"
    )


@dataclass
class MaskedLmConfig(DropWorstConfig):
    # A key of the stock config, which has no effect here.
    tpu: bool = II("common.tpu")


@dataclass
class CrossEntropyConfig(GenerationConfig, DropWorstConfig):
    sentence_avg: bool = II("optimization.sentence_avg")


@dataclass
class TokenConfig(CrossEntropyConfig, SmoothingConfig):
    z_loss: float = flag(0.0, "weight of the squared log-normaliser", within())
    report_accuracy: bool = flag(False, "log token accuracy")
    ignore_prefix_size: int = flag(0, "leave out the first N target tokens", within())
    subtract_target_entropy: bool = flag(False, "report the loss as a KL divergence")


class PerplexityPerToken(Perplexity):
    """Where the loss is not the NLL per token, `nll_loss` is logged beside it."""

    def log(self, totals: Mapping[str, Tensor]) -> None:
        Perplexity(of="nll_loss" if "nll_loss" in totals else "loss").log(totals)


class Tokens(Likelihood):
    """A flag that its config lacks is off."""

    statistics: tuple[Statistic, ...] = (
        Mean("loss", bits=True),
        NLL,
        PerplexityPerToken(of="loss"),
    )
    first_output = False
    """Whether to score the model's first output, as `masked_lm` does."""

    def __init__(self, cfg: DropWorstConfig, task: Task) -> None:
        check_vocabulary(task)
        super().__init__(cfg, task)
        # Each read of a config takes as long as a dozen launches. Stock's methods read these too.
        self.sentence_avg = bool(getattr(cfg, "sentence_avg", False))
        self.eps = getattr(cfg, "label_smoothing", 0.0)
        self.ignore_prefix_size = getattr(cfg, "ignore_prefix_size", 0)
        self.report_accuracy = getattr(cfg, "report_accuracy", False)
        self._as_kl = getattr(cfg, "subtract_target_entropy", False)
        self._drop_worst = cfg.drop_worst_ratio, cfg.drop_worst_after
        self._options: dict[str, Any] = {
            "label_smoothing": self.eps,
            "smooth_over": getattr(cfg, "smooth_over", "all"),
            "z_loss": getattr(cfg, "z_loss", 0.0),
            "token_loss": None,
            "ignore_index": self.padding_idx,
            "backend": cfg.loss_backend,
        }
        differs = self.sentence_avg or self.terms or self.data_flags or cfg.drop_worst_ratio
        self._logs_nll = bool(differs) or hasattr(cfg, "label_smoothing")

    def run(self, plan: Plan) -> Batch:
        plan.logits |= bool(self._options["z_loss"] or self._options["token_loss"])
        heads = self._heads(plan, self.ignore_prefix_size, self.first_output)
        sentences = max(1, len(plan.sample["target"]))
        return Batch(plan, heads, 1 if self.sentence_avg else heads[0].ntokens / sentences)

    def run_teacher(self, teacher: Model, plan: Plan) -> Head:
        own = Plan(teacher, plan.sample, logits=plan.logits)
        return replace(Tokens.run(self, own).heads[0], output=None)

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        head, plan, sample = batch.heads[0], batch.plan, batch.plan.sample
        if self._options["z_loss"] and head.weight is LOG_PROBS:
            raise ValueError(
                "--z-loss needs a model whose probabilities are a softmax; this one normalises in "
                "its own way, so set --z-loss 0"
            )
        ratio, after = self._drop_worst
        ratio = ratio if ratio and plan.model.training and self.step.num_updates > after else 0
        share = weight * plan.likelihood_share
        result, totals = batch.score(losses, share, drop_worst_ratio=ratio, **self._options)
        size: float = len(sample["target"]) if self.sentence_avg else head.ntokens
        if ratio:
            # Sentences count by the share of tokens that is kept, so the loss keeps its scale.
            size = size * result.kept / max(1, head.ntokens) if self.sentence_avg else result.kept
        values: Values = {"loss": result.loss, "sample_size": size, "totals": totals}
        if self._logs_nll:
            ntokens = head.ntokens if self.ignore_prefix_size else sample["ntokens"]
            values.update(nll_loss=result.nll / plan.scored_views, ntokens=ntokens)
            # A masked language model scores few of its `ntokens`, which still count towards `wps`.
            if head.ntokens != ntokens:
                values["nll_loss:weight"] = head.ntokens
        if self.report_accuracy:
            values.update(n_correct=result.correct, total=result.count * plan.scored_views)
        if self._as_kl:
            kept = result.weight_by_position()
            entropy = plan.likelihood_share * plan.scored_views * self._entropy(head.vocab_size)
            values["loss"] = result.loss - entropy * (kept if result.loss.dim() else kept.sum())
        if "report_by_corpus" in self.data_flags:
            values["nll_loss_by_group"] = (
                result.nll_by_position() / plan.scored_views,
                head.target != self.padding_idx,
                head.per_position(self.corpora.of(sample)),
            )
        return values

    def _mass_of_others(self, vocab_size: int) -> float:
        """What the smoothed target gives all the other classes together: fairseq's epsilon."""
        return self.eps * (1 if self._options["smooth_over"] == "others" else 1 - 1 / vocab_size)

    def _entropy(self, vocab_size: int) -> float:
        others = self._mass_of_others(vocab_size)
        parts = ((1 - others, 1), (others, vocab_size - 1))
        return -sum(mass * math.log(mass / classes) for mass, classes in parts if mass)

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        values = self.compute(model, sample, "none")
        return {**values, "loss": values["loss"].flatten()}


class TokenCriterion(Tokens):
    """Label-smoothed cross-entropy, with every shared flag and term. Override `token_loss`."""

    config = TokenConfig
    statistics: tuple[Statistic, ...] = (Mean("loss", bits=True), *BESIDE_THE_LOSS)

    def __init__(self, cfg: TokenConfig, task: Task) -> None:
        super().__init__(cfg, task)
        # The cross-entropy has a closed form and kernels, so it never goes through the method.
        if type(self).token_loss is not TokenCriterion.token_loss:
            self._options["token_loss"] = self.token_loss

    def token_loss(self, rows: Rows) -> Tensor:
        """`[n]` losses, before smoothing. The rules of a `RowLoss` hold for it."""
        return F.cross_entropy(rows.logits, rows.target, reduction="none")

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        values = super().compute_unreduced(model, sample)
        # The stock criterion's shape.
        return {**values, "loss": values["loss"][:, None]}

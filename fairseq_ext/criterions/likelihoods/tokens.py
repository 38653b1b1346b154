"""A cross-entropy per target token, with the log of fairseq's `cross_entropy`, and drop-worst."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import II
from torch import Tensor

from ...functional import ObjectiveOutput
from ...metrics import Mean, Perplexity, Statistic
from .. import (
    Batch,
    FusedLoss,
    GenerationConfig,
    Head,
    Likelihood,
    LikelihoodConfig,
    Model,
    Plan,
    Sample,
    Task,
    Values,
    check_vocabulary,
    flag,
    within,
)

NLL = Mean("nll_loss", per="ntokens", bits=True, optional=True)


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
class CrossEntropyConfig(GenerationConfig, DropWorstConfig):
    sentence_avg: bool = II("optimization.sentence_avg")


class PerplexityPerToken(Perplexity):
    """Where the loss is not the NLL per token, `nll_loss` is logged beside it."""

    def log(self, totals: Mapping[str, Tensor]) -> None:
        Perplexity(of="nll_loss" if "nll_loss" in totals else "loss").log(totals)


class Tokens(Likelihood):
    statistics: tuple[Statistic, ...] = (
        Mean("loss", bits=True),
        NLL,
        PerplexityPerToken(of="loss"),
    )

    def __init__(self, cfg: DropWorstConfig, task: Task) -> None:
        check_vocabulary(task)
        super().__init__(cfg, task)
        self.sentence_avg = bool(getattr(cfg, "sentence_avg", False))
        # Each read of a config takes as long as a dozen launches.
        self._drop_worst = cfg.drop_worst_ratio, cfg.drop_worst_after
        self.head_options: dict[str, Any] = {"logits": False}
        self.loss_options: dict[str, Any] = {
            "ignore_index": self.padding_idx,
            "backend": cfg.loss_backend,
        }

    def _head_options(self, plan: Plan) -> dict[str, Any]:
        return {**self.head_options, "logits": None} if plan.logits else self.head_options

    def run(self, plan: Plan) -> Batch:
        options = {**self._head_options(plan), "read": plan.read}
        if plan.views == 1:
            heads = [self.head(plan.model, plan.sample, **options)]
        else:
            options.update(noise=plan.noise, same_masks=plan.same_masks, separate=plan.separate)
            heads = list(self.twin_heads(plan.model, plan.sample, **options))
        sentences = max(1, len(plan.sample["target"]))
        return Batch(plan, heads, 1 if self.sentence_avg else heads[0].ntokens / sentences)

    def run_teacher(self, teacher: Model, plan: Plan) -> Head:
        head = self.head(teacher, plan.sample, **self._head_options(plan))
        return Head(head.features, head.weight, head.bias, head.target, head.ntokens, None)

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        head, plan, sentences = batch.heads[0], batch.plan, len(batch.sample["target"])
        ratio, after = self._drop_worst
        ratio = ratio if batch.model.training and self.step.num_updates > after else 0
        share = weight * plan.likelihood_share
        result, totals = batch.score(losses, share, drop_worst_ratio=ratio, **self.loss_options)
        size: float = sentences if self.sentence_avg else head.ntokens
        if ratio:
            # Sentences count by the share of tokens that is kept, so the loss keeps its scale.
            size = size * result.kept / max(1, head.ntokens) if self.sentence_avg else result.kept
        values: Values = {"loss": result.loss, "sample_size": size, "totals": totals}
        if "report_by_corpus" in self.data_flags:
            values["nll_loss_by_group"] = (
                result.nll_by_position() / plan.scored_views,
                head.target != self.padding_idx,
                head.per_position(self.corpora.of(batch.sample)),
            )
        return {**values, **self.stock_log(batch, result)}

    def stock_log(self, batch: Batch, result: ObjectiveOutput) -> Values:
        differs = self.sentence_avg or self.terms or self.data_flags or self._drop_worst[0]
        return nll_loss(batch, result, batch.sample["ntokens"]) if differs else {}

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        values = self.compute(model, sample, "none")
        return {**values, "loss": values["loss"].flatten()}


def nll_loss(batch: Batch, result: ObjectiveOutput, ntokens: int) -> Values:
    """The mean of the scored views."""
    # A masked language model scores few of its `ntokens`, which still count towards `wps`.
    scored = batch.heads[0].ntokens
    weight = {} if scored == ntokens else {"nll_loss:weight": scored}
    return {"nll_loss": result.nll / batch.plan.scored_views, "ntokens": ntokens, **weight}

"""A cross-entropy per target token, with the log of fairseq's `cross_entropy`, and drop-worst."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import II
from torch import Tensor

from ...functional import ObjectiveOutput, Terms, linear_objective
from ...metrics import Mean, Perplexity
from .. import Head, Model, Sample, Task, check_vocabulary
from .._flags import flag, within
from ..terms import Passes, Values, Views
from .likelihood import Likelihood, LikelihoodConfig, with_terms

NLL = Mean("nll_loss", per="ntokens", bits=True, optional=True)


@dataclass
class DropWorstConfig(LikelihoodConfig):
    drop_worst_ratio: float = flag(
        0.0,
        "share of each batch's tokens to drop, highest loss first",
        within(0, 1, open_high=True),
    )
    drop_worst_after: int = flag(0, "drop once the update count is greater than this", within())


@dataclass
class TokensConfig(DropWorstConfig):
    sentence_avg: bool = II("optimization.sentence_avg")


class PerplexityPerToken(Perplexity):
    """Where the loss is not the NLL per token, `nll_loss` is logged beside it."""

    def log(self, totals: Mapping[str, Tensor]) -> None:
        Perplexity(of="nll_loss" if "nll_loss" in totals else "loss").log(totals)


class Tokens(Likelihood):
    statistics = with_terms(Mean("loss", bits=True), NLL, PerplexityPerToken(of="loss"))

    def __init__(self, cfg: DropWorstConfig, task: Task) -> None:
        check_vocabulary(task)
        super().__init__(cfg, task)
        self.sentence_avg = bool(getattr(cfg, "sentence_avg", False))
        self.head_options: dict[str, Any] = {"logits": False}
        self.loss_options: dict[str, Any] = {
            "ignore_index": self.padding_idx,
            "backend": cfg.loss_backend,
        }

    def run(self, model: Model, sample: Sample, passes: Passes) -> Views:
        options = {**self.head_options, "read": passes.read}
        if passes.views == 1:
            heads: Sequence[Head] = [self.head(model, sample, **options)]
        else:
            options.update(noise=passes.noise, same_masks=passes.same_masks)
            options.update(separate=self.reads_output)
            heads = self.twin_heads(model, sample, **options)
        head = heads[0]
        per_sentence = 1 if self.sentence_avg else head.ntokens / max(1, len(sample["target"]))
        return Views(heads, head.output, head.reading, per_sentence)

    def run_teacher(self, teacher: Model, sample: Sample) -> Any:
        # Only z-loss needs logits, and a teacher has none.
        head = self.head(teacher, sample, **{**self.head_options, "logits": False})
        return head.features, head.weight, head.bias

    def score(
        self,
        model: Model,
        sample: Sample,
        views: Views,
        teachers: Sequence[Any],
        terms: Terms,
        reduction: str,
    ) -> Values:
        head, sentences = views.scores[0], len(sample["target"])
        started = model.training and self.step.num_updates > self.cfg.drop_worst_after
        ratio = self.cfg.drop_worst_ratio if started else 0
        result = linear_objective(
            [view.features for view in views.scores],
            head.weight,
            head.host_target,
            bias=head.bias,
            terms=terms,
            teachers=teachers,
            drop_worst_ratio=ratio,
            position_weight=None if views.weights is None else head.per_position(views.weights),
            reduction=reduction,
            **self.loss_options,
        )
        size: float = sentences if self.sentence_avg else head.ntokens
        if ratio:
            # Sentences count by the share of tokens that is kept, so the loss keeps its scale.
            size = size * result.kept / max(1, head.ntokens) if self.sentence_avg else result.kept
        values: Values = {"loss": result.loss, "kl": result.kl, "teacher_kl": result.teacher_kl}
        if "report_by_corpus" in self.data_flags:
            values["nll_loss_by_group"] = (
                result.nll_by_position() / terms.scored_views,
                head.target != self.padding_idx,
                head.per_position(self.corpora.of(sample)),
            )
        return {**values, "sample_size": size, **self.describe(sample, head, result, terms)}

    def describe(self, sample: Sample, head: Head, result: ObjectiveOutput, terms: Terms) -> Values:
        """The rest of the stock criterion's log."""
        differs = self.sentence_avg or self.terms or self.data_flags or self.cfg.drop_worst_ratio
        return nll_loss(result, terms, head.ntokens, sample["ntokens"]) if differs else {}

    def compute_unreduced(self, model: Model, sample: Sample) -> Values:
        values = self.compute(model, sample, "none")
        return {**values, "loss": values["loss"].flatten()}


def nll_loss(result: ObjectiveOutput, terms: Terms, scored: int, ntokens: int) -> Values:
    """The mean of the scored views."""
    # A masked language model scores few of its `ntokens`, which still count towards `wps`.
    weight = {} if scored == ntokens else {"nll_loss:weight": scored}
    return {"nll_loss": result.nll / terms.scored_views, "ntokens": ntokens, **weight}

"""The methods of fairseq's two cross-entropies that tasks call and subclasses override.

Both cases make the logits themselves, so they get stock's steps, unfused.
"""

from inspect import getmodule
from typing import Any

from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
)
from torch import Tensor

from .. import Model, Sample, Task, Values, read_names
from .smoothed import TokenConfig, TokenCriterion, mass_of_others
from .tokens import Tokens

_METHODS = ("compute_loss", "compute_accuracy", "get_lprobs_and_target")


def _overrides(criterion: Tokens, base: type, *names: str) -> bool:
    return any(getattr(type(criterion), name) is not getattr(base, name) for name in names)


def _refuse_what_stock_lacks(criterion: Tokens) -> None:
    names = ("z_loss", "drop_worst_ratio", "subtract_target_entropy", "log_terms")
    given = [name for name in names if getattr(criterion.cfg, name, None)]
    for name in [*given, *criterion.data_flags] + ["loss_terms"] * bool(criterion.terms):
        raise ValueError(
            f"--{name.replace('_', '-')} does not work with a task or a subclass that uses "
            "compute_loss; leave it out"
        )


def _refuse_if_bypassed(criterion: Any, base: type) -> None:
    """Unless a subclass has called `compute_loss`, the task has, in place of the criterion."""
    home: Any = getmodule(criterion.task.valid_step)
    validates_itself = not home.__name__.startswith("fairseq.")
    methods = [x for x in _METHODS if hasattr(base, x)]
    bypassed = validates_itself and not _overrides(criterion, base, *methods)
    if bypassed and read_names(criterion.cfg.report_generation):
        raise ValueError(
            f"--report-generation would do nothing, since {type(criterion.task).__name__} calls "
            "compute_loss and not the criterion; leave it out"
        )


def _stock_steps(
    criterion: Any, model: Model, sample: Sample, reduction: str
) -> tuple[Any, Values]:
    _refuse_what_stock_lacks(criterion)
    output = model(**sample["net_input"])
    loss, nll = criterion.compute_loss(model, output, sample, reduce=reduction == "sum")
    size = len(sample["target"]) if criterion.sentence_avg else sample["ntokens"]
    return output, {"loss": loss, "nll_loss": nll, "sample_size": size}


class StockCrossEntropy(Tokens):
    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        if not _overrides(self, StockCrossEntropy, "compute_loss"):
            return super().compute(model, sample, reduction)
        _, values = _stock_steps(self, model, sample, reduction)
        del values["nll_loss"]
        return {**values, "nll_loss": values["loss"]} if self.sentence_avg else values

    def compute_loss(
        self, model: Model, net_output: Any, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        _refuse_what_stock_lacks(self)
        _refuse_if_bypassed(self, StockCrossEntropy)
        return CrossEntropyCriterion.compute_loss(self, model, net_output, sample, reduce)


class StockLabelSmoothed(TokenCriterion):
    get_lprobs_and_target = LabelSmoothedCrossEntropyCriterion.get_lprobs_and_target
    compute_accuracy = LabelSmoothedCrossEntropyCriterion.compute_accuracy

    def __init__(self, cfg: TokenConfig, task: Task) -> None:
        super().__init__(cfg, task)
        # The stock class's attributes, which its methods and its subclasses read.
        self.eps, self.ignore_prefix_size = cfg.label_smoothing, cfg.ignore_prefix_size
        self.report_accuracy = cfg.report_accuracy

    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        if not _overrides(self, StockLabelSmoothed, *_METHODS):
            return super().compute(model, sample, reduction)
        output, values = _stock_steps(self, model, sample, reduction)
        if self.report_accuracy:
            values["n_correct"], values["total"] = self.compute_accuracy(model, output, sample)
        return values

    def compute_loss(
        self, model: Model, net_output: Any, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        _refuse_what_stock_lacks(self)
        _refuse_if_bypassed(self, StockLabelSmoothed)
        log_probs, target = self.get_lprobs_and_target(model, net_output, sample)
        others = mass_of_others(self.cfg, self.eps, log_probs.shape[-1])
        # Not by stock's function, whose formula has changed. Its results are columns too.
        each, target = others / (log_probs.shape[-1] - 1), target[:, None]
        nll = -log_probs.gather(-1, target)
        loss = (1 - others - each) * nll - each * log_probs.sum(-1, keepdim=True)
        loss, nll = (x.masked_fill(target == self.padding_idx, 0) for x in (loss, nll))
        return (loss.sum(), nll.sum()) if reduce else (loss, nll)

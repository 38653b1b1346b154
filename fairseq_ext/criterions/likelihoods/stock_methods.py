"""The methods of fairseq's two cross-entropies that tasks call and subclasses override.

Both cases make the logits themselves, so they get stock's steps, unfused.
"""

from inspect import getmodule
from typing import Any

from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from torch import Tensor

from ...adapters.protocols import Model, Sample, Task
from .._base import Values
from .._flags import read_names, spelled
from .tokens import TokenCriterion, Tokens

_METHODS = ("compute_loss", "compute_accuracy", "get_lprobs_and_target")


class StockCrossEntropy(Tokens):
    def __init__(self, cfg: Any, task: Task) -> None:
        super().__init__(cfg, task)
        ours = StockLabelSmoothed if isinstance(self, StockLabelSmoothed) else StockCrossEntropy
        self._is_overridden = any(
            getattr(type(self), name) is not getattr(ours, name)
            for name in _METHODS
            if hasattr(ours, name)
        )

    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        if not self._is_overridden:
            return super().compute(model, sample, reduction)
        self._refuse_what_stock_lacks()
        output = model(**sample["net_input"])
        loss, nll = self.compute_loss(model, output, sample, reduce=reduction == "sum")
        size = len(sample["target"]) if self.sentence_avg else sample["ntokens"]
        values = {"loss": loss, "sample_size": size}
        if self._logs_nll:
            values["nll_loss"] = nll if isinstance(self, TokenCriterion) else loss
        if self.report_accuracy:
            own: Any = self
            values["n_correct"], values["total"] = own.compute_accuracy(model, output, sample)
        return values

    def compute_loss(
        self, model: Model, net_output: Any, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        self._refuse_what_stock_lacks()
        return CrossEntropyCriterion.compute_loss(self, model, net_output, sample, reduce)

    def _refuse_what_stock_lacks(self) -> None:
        names = ("z_loss", "drop_worst_ratio", "subtract_target_entropy", "log_terms")
        given = [name for name in names if getattr(self.cfg, name, None)]
        if given := [*given, *self.data_flags, *(["loss_terms"] if self.terms else [])]:
            raise ValueError(
                f"{spelled(given[0])} does not work with a task or a subclass that uses "
                "compute_loss; leave it out"
            )
        # Unless a subclass has called `compute_loss`, the task has, in place of the criterion.
        home: Any = getmodule(self.task.valid_step)
        is_bypassed = not (self._is_overridden or home.__name__.startswith("fairseq."))
        if is_bypassed and read_names(self.cfg.report_generation):
            raise ValueError(
                f"--report-generation would do nothing, since {type(self.task).__name__} calls "
                "compute_loss and not the criterion; leave it out"
            )


class StockLabelSmoothed(StockCrossEntropy, TokenCriterion):
    get_lprobs_and_target = LabelSmoothedCrossEntropyCriterion.get_lprobs_and_target
    compute_accuracy = LabelSmoothedCrossEntropyCriterion.compute_accuracy

    def compute_loss(
        self, model: Model, net_output: Any, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        self._refuse_what_stock_lacks()
        log_probs, target = self.get_lprobs_and_target(model, net_output, sample)
        others = self._mass_of_others(log_probs.shape[-1])
        # Not by stock's function, whose formula has changed. Its results are columns too.
        each, target = others / (log_probs.shape[-1] - 1), target[:, None]
        nll = -log_probs.gather(-1, target)
        loss = (1 - others - each) * nll - each * log_probs.sum(-1, keepdim=True)
        loss, nll = (x.masked_fill(target == self.padding_idx, 0) for x in (loss, nll))
        return (loss.sum(), nll.sum()) if reduce else (loss, nll)

"""Someone else's criterion as a likelihood, whose loss is its own `forward`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..adapters.generation import dictionary_of
from ..adapters.heads import Call, Head, Plan, Result, copied, foreign_heads
from ..adapters.model import replaced, watching_states
from ..adapters.protocols import Model, Sample
from ..adapters.trainer import collectives_started, names_a_collective
from ..metrics import DUMMY, ForeignReporter, Mean, Perplexity, Statistic, marked
from ._base import Criterion, Values
from ._batch import Batch, FusedLoss
from ._chosen_terms import configs_of
from ._deferring import Deferring
from ._flags import own_fields, spelled
from ._foreign_flags import ForeignConfig, without_unused_flags
from ._likelihood import Likelihood

logger = logging.getLogger(__name__)


class Foreign(Likelihood):
    """It stands beside the criterion, which keeps its class. With no flag it only defers."""

    config = ForeignConfig
    # They only reserve their names, since the criterion logs them.
    statistics: Sequence[Statistic] = (Mean("loss"), Mean("nll_loss"), Perplexity())
    _reporter: ForeignReporter
    _reporter_class = ForeignReporter
    _logs_unknown_keys = True

    def __init__(self, cfg: Any, criterion: Any) -> None:
        task: Any = getattr(criterion, "task", None)
        super().__init__(cfg, task)
        self.statistics = tuple(x for x in self.statistics if x not in Foreign.statistics)
        self.deferring, self._kind = Deferring(criterion, task or criterion), type(criterion)
        self._unnamed_terms, self._widths = [], dict[int, set[int]]()
        self._was_called, self._has_scaled, self._said = False, False, set[str]()
        self.dynamic_graph |= bool(self.terms)
        self._is_declared = isinstance(getattr(criterion, "communicates", None), bool)
        if self._is_declared:
            self.communicates |= criterion.communicates
        else:
            self.communicates |= names_a_collective([type(x) for x in criterion.modules()])
        for term in self.terms.values():
            flags = (
                field.name for config in configs_of(type(term)) for field in own_fields(config)
            )
            if taken := [spelled(name) for name in flags if name not in cfg.offered]:
                logger.info(f"{taken[0]} is not ours in this job, so our term has its default")
        if self.terms:
            # The trainer finds their weights there.
            criterion.fairseq_ext_terms = self._trained_terms

    def _stored_config(self, job: Any) -> Any:
        return without_unused_flags(job, self._kind)

    def around_forward(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.deferring.is_running:
            return method(model, *args, **kwargs)
        self._was_called = True
        if not self.statistics:
            whole = partial(self._watched, method, model, *args, **kwargs)
            return self.deferring.as_forward(model, whole)
        given, args = (args[0], args[1:]) if args else (kwargs.pop("sample"), ())
        if not given:
            return method(model, given, *args, **kwargs)
        if not (isinstance(given, Mapping) and {"net_input", "target"} <= given.keys()):
            raise ValueError(
                f"{self._kind.__name__} is given a batch with no net_input or no target, which "
                "--loss-terms and --report-generation need; leave them out"
            )
        results: list[Result] = []
        sample = copied(given)
        self._hooks.on_host.remember({"target": self.on_host(given["target"])}, sample)

        def forward(model: Any, batch: Any, counts: bool = True) -> Result:
            # A run that is only for the scores must not advance the criterion's own counters.
            attributes = vars(self.deferring.criterion)
            before = dict(attributes)
            try:
                return self._watched(method, model, batch, *args, **kwargs)
            finally:
                if not counts:
                    attributes.update(before)

        def compute(inner: Model, sample: Sample) -> Values:
            call = Call(
                inner,
                sample,
                self.step,
                forward=forward,
                deferred=self.deferring.run,
                # Its code may ask for `model.module`. One of ours would enter the wrapper again.
                wrapper=inner if issubclass(self._kind, Criterion) else model,
                given=given,
            )
            with replaced(model, **({} if inner is model else {"forward": inner})):
                values, result = self._values(call)
            results.append(result)
            return values

        loss, _, ours = self._pass(model, sample, compute, reduce=False)
        ((_, size, log),) = results
        if self.step.is_dummy_batch:
            return loss * 0, size * 0, log and {**log, DUMMY: 1}
        return loss, size, {**log, **marked(ours)}

    def _watched(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = collectives_started()
        try:
            return method(*args, **kwargs)
        finally:
            if not self._is_declared and collectives_started() != before:
                self.communicates = True

    def _values(self, call: Call) -> tuple[Values, Result]:
        """Ours, and the criterion's own with the terms in its log's `loss`."""
        if not any(self._terms_in(call.model.training)):
            result = self.deferring.run(call.model, partial(call.forward, call.wrapper, call.given))
            return {"loss": result[0], "sample_size": result[1]}, result
        values = self._compute(call)
        loss, size, log = call.results[0]
        if "terms" not in values:
            return {**values, "loss": loss}, call.results[0]
        if loss.numel() > 1:
            raise ValueError(
                f"{self._kind.__name__} returns a loss for each token (reduce=False), to which "
                "--loss-terms cannot be added; leave it out"
            )
        # The terms are sums, and the criterion's loss may be a mean with a sample size of 1.
        scale, share = size / max(1, values["sample_size"]), call.likelihood_share
        if not (self._has_scaled or self.step.is_dummy_batch):
            self._has_scaled = True
            if scale != 1:
                logger.info(
                    f"{self._kind.__name__} gives a sample size of {float(size):g} for "
                    f"{call.positions} positions, so the terms' sums are scaled by that ratio"
                )
        own, added = share * sum(x[0] for x in call.results), scale * values["loss"]
        logs, log = [x[2] for x in call.results], dict(log)
        if "loss" in log:
            # The log may have a sample size of its own, as for a sum where the loss is a mean.
            own_size: Any = log.get("sample_size", size)
            logged = own_size / max(1, values["sample_size"]) * values["loss"]
            log["loss"] = share * sum(x["loss"] for x in logs) + torch.as_tensor(logged).detach()
        if "nll_loss" in log and len(logs) > 1:
            log["nll_loss"] = sum(x["nll_loss"] for x in logs) / len(logs)

        def parts() -> dict[str, Tensor]:
            return {**{name: scale * x for name, x in values["parts"]().items()}, "likelihood": own}

        return {**values, "loss": own + added, "parts": parts}, (loss, size, log)

    def _run_models(self, plan: Any, teachers: Sequence[Model]) -> Batch:
        target, classes = plan.sample["target"], len(dictionary_of(plan.model, self.task) or ())
        watching: Any = watching_states(plan.model) if plan.states else nullcontext({})
        with watching as states:
            found = foreign_heads(
                plan,
                teachers,
                self._runner.layout,
                host=self.on_host(target),
                pad=self.padding_idx,
                prefix=self.cfg.ignore_prefix_size,
                widths=self._widths.setdefault(classes, {classes}),
            )
        # A criterion may ignore --sentence-avg, as nat_loss does.
        if self.cfg.sentence_avg and not self.step.is_dummy_batch:
            self.cfg.sentence_avg = bool(plan.results[0][1] == len(target))
        if found is None:
            batch = super()._run_models(plan, teachers)
        else:
            batch = Batch(plan, found[0], teachers=found[1], _states=states)
        if not self.cfg.sentence_avg:
            batch.size_per_sentence = batch.heads[0].ntokens / len(target)
        return batch

    def run(self, plan: Plan) -> Batch:
        """Where the criterion has not run the model on the batch as it was given."""
        name = self._kind.__name__
        if "prev_target" in plan.sample:
            raise ValueError(
                f"--loss-terms needs a non-autoregressive model's scores for the batch as the task "
                f"gives it, and {name} changes that first; leave the flag out"
            )
        self._say_once(
            f"{name} does not score the batch as it is, so the terms take their own pass"
        )
        return Batch(plan, self._heads(plan, self.cfg.ignore_prefix_size, False))

    def run_teacher(self, teacher: Model, plan: Plan) -> Head:
        return replace(
            self.run(Plan(teacher, plan.sample, logits=plan.logits)).heads[0], output=None
        )

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.info(message)

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        """Of the terms alone."""
        call: Any = batch.plan
        size = len(call.sample["target"]) if self.cfg.sentence_avg else call.positions
        if not losses:
            return {"loss": 0.0, "sample_size": size, "totals": {}}
        backend = self.cfg.loss_backend
        result, totals = batch.score(losses, ignore_index=self.padding_idx, backend=backend)
        return {"loss": result.loss, "sample_size": size, "totals": totals}

    def reduce(self, outputs: Sequence[Values], theirs: Any, training: bool) -> None:
        """Stands in for the task's `reduce_metrics`, which is `theirs`."""
        is_due = (self.terms or self._logged) if training else self._generation
        if is_due and any(outputs) and not self._was_called:
            flag = "--loss-terms" if training else "--report-generation"
            raise ValueError(
                f"{flag} would do nothing, since {type(self.task).__name__} never calls the "
                f"forward method of {self._kind.__name__}; leave it out"
            )
        self._was_called = False
        self._reporter.log_beside(outputs, theirs)


setattr(Foreign, "__dataclass", ForeignConfig)

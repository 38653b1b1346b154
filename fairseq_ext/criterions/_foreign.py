"""Someone else's criterion as a likelihood, whose loss is its own `forward`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..adapters.batches import Inputs, two_views
from ..adapters.generation import dictionary_of
from ..adapters.heads import Candidate, HeadSearch, Plan, lined_up, of_one_kind
from ..adapters.model import replaced, watching_states
from ..adapters.protocols import Model, Sample
from ..adapters.trainer import collectives_started, names_a_collective
from ..metrics import DUMMY, ForeignReporter, Mean, Perplexity, marked
from ._base import Criterion, Values
from ._batch import Batch, FusedLoss
from ._deferring import Deferring
from ._foreign_flags import ForeignConfig, without_unused_flags
from ._likelihood import Likelihood

logger = logging.getLogger(__name__)

Result = tuple[Tensor, Any, Values]
"""A loss, its sample size and its logging output."""


@dataclass(kw_only=True)
class _Call(Plan):
    """One call of the criterion. `sample` is a copy of `given`, which the criterion may change."""

    forward: Callable[[Any, Any], Result]
    wrapper: Any
    given: Any
    results: list[Result] = field(default_factory=list)
    """Of each scored view."""
    size: Any = 1
    """What the terms' sums are divided by, as the criterion's loss is by its sample size."""


def _copied(value: Any) -> Any:
    """New dicts around the same tensors."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return {k: _copied(x) for k, x in value.items()} if isinstance(value, dict) else value


class Foreign(Likelihood):
    """It stands beside the criterion, which keeps its class. With no flag it only defers."""

    config = ForeignConfig
    # They only reserve their names, since the criterion logs them.
    statistics = (Mean("loss"), Mean("nll_loss"), Perplexity())
    _reporter: ForeignReporter
    _reporter_class = ForeignReporter

    def __init__(self, cfg: ForeignConfig, criterion: Any) -> None:
        super().__init__(cfg, getattr(criterion, "task", None))
        self.statistics = tuple(x for x in self.statistics if x not in Foreign.statistics)
        self.deferring, self._kind = Deferring(criterion, self.task or criterion), type(criterion)
        self._unnamed_terms, self._widths = [], dict[int, set[int]]()
        self._was_called = self._said_scale = False
        self.dynamic_graph |= bool(self.terms)
        self._is_declared = isinstance(getattr(criterion, "communicates", None), bool)
        if self._is_declared:
            self.communicates |= criterion.communicates
        else:
            self.communicates |= names_a_collective([type(x) for x in criterion.modules()])
        if self.terms:
            # The trainer finds their weights there.
            criterion.fairseq_ext_terms = self._trained_terms

    def _logs_only_known_keys(self) -> bool:
        return self._kind.__module__.startswith("fairseq.")

    def _stored_config(self, job: Any) -> Any:
        return without_unused_flags(job, self._kind)

    def around_forward(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.deferring.is_running:
            return method(model, *args, **kwargs)
        self._was_called = True
        if not self.statistics:
            return self.deferring.as_forward(
                model, partial(self._watched, method, model, *args, **kwargs)
            )
        given, args = (args[0], args[1:]) if args else (kwargs.pop("sample"), ())
        if not isinstance(given, Mapping) or (given and "target" not in given):
            raise ValueError(
                f"{self._kind.__name__} is given a batch with no target, which --loss-terms and "
                "--report-generation need; leave them out"
            )
        if not given:
            return method(model, given, *args, **kwargs)
        sample, own = _copied(given), list[Result]()

        def forward(model: Any, sample: Any) -> Result:
            return self._watched(method, model, sample, *args, **kwargs)

        def compute(inner: Model, sample: Sample) -> Values:
            # Its code may ask for `model.module`. One of ours would enter the wrapper again.
            wrapper = inner if issubclass(self._kind, Criterion) else model
            call = _Call(inner, sample, self.step, forward=forward, wrapper=wrapper, given=given)
            with replaced(model, **({} if inner is model else {"forward": inner})):
                values = self._values(call)
            own.append(values.pop("own"))
            return values

        loss, _, ours = self._pass(model, sample, compute, reduce=False)
        _, size, log = own[0]
        if self.step.is_dummy_batch:
            return loss * 0, size * 0, log and {**log, DUMMY: 1}
        return loss, size, {**log, **marked(ours)}

    def _watched(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = collectives_started()
        result = method(*args, **kwargs)
        if not self._is_declared and collectives_started() != before:
            self.communicates = True
        return result

    def _values(self, call: _Call) -> Values:
        """The terms are sums over positions, and are scaled to the criterion's sample size."""
        if not any(self._terms_in(call.model.training)):
            result = self.deferring.run(call.model, partial(call.forward, call.wrapper, call.given))
            return {"loss": result[0], "sample_size": result[1], "own": result}
        values = self._compute(call)
        (loss, size, log), *second = call.results
        if loss.numel() > 1:
            raise ValueError(
                f"{self._kind.__name__} returns a loss for each token (reduce=False), to which "
                "--loss-terms cannot be added; leave it out"
            )
        scale, share = size / max(1, call.size), call.likelihood_share
        if not (self._said_scale or self.step.is_dummy_batch):
            self._said_scale = True
            if scale != 1 and self.terms:
                logger.info(
                    f"{self._kind.__name__} gives a sample size of {float(size):g} for "
                    f"{call.size} positions, so the terms' sums are scaled by that ratio"
                )
        own, added = share * sum(x[0] for x in call.results), scale * values["loss"]
        log = dict(log)
        if "loss" in log and "terms" in values:
            logged = share * sum(x[2]["loss"] for x in call.results)
            log["loss"] = logged + torch.as_tensor(added).detach()
        if "nll_loss" in log and second:
            log["nll_loss"] = (log["nll_loss"] + second[0][2]["nll_loss"]) / 2
        of_terms = values["parts"]

        def parts() -> dict[str, Tensor]:
            return {**{name: scale * x for name, x in of_terms().items()}, "likelihood": own}

        total = own + added if "terms" in values else loss
        return {**values, "loss": total, "parts": parts, "own": (loss, size, log)}

    def _run_models(self, plan: Any, teachers: Sequence[Model]) -> Batch:
        """The first view is the criterion's own run, which shows where the others can stop."""
        model, sample, pad = plan.model, plan.sample, self.padding_idx
        target, net_input = sample["target"], sample["net_input"]
        host = self.on_host(target)
        shapes = {tuple(target.shape), (target.numel(),), (int((host != pad).sum()),)}
        classes = len(dictionary_of(model, self.task) or ())
        widths = self._widths.setdefault(classes, {classes})
        inputs: list[Inputs] = [lambda: nullcontext(net_input)]
        if plan.views == 2:
            inputs = two_views(
                model,
                net_input,
                len(target),
                self._runner.layout,
                plan.noise,
                separate=True,
                same_masks=plan.same_masks,
            )

        def run(own: Any, wrapper: Any, batch: Any, key: Any, is_scored: bool) -> Candidate:
            search = HeadSearch(own, batch, shapes, widths, None if is_scored else key)
            forward = partial(search.run, partial(plan.forward, wrapper, batch))
            result = self.deferring.run(own, forward, must_find=is_scored)
            plan.results += [result] if is_scored else []
            return search.head(key)

        with inputs[0](), watching_states(model) if plan.states else nullcontext({}) as states:
            found = [run(model, plan.wrapper, plan.given, None, True)]
        for view in inputs[1:]:
            with view() as noised:
                batch = _copied({**sample, "net_input": noised})
                found.append(run(model, plan.wrapper, batch, found[0].key, plan.scored_views > 1))
        # Not under no_grad, which marks a pass that only prepares another. Teachers are frozen.
        key = None if hasattr(model, "fused_head") else found[0].key
        taught = [run(x, x, _copied(sample), key, False) for x in teachers]

        if (mask := found[0].mask) is not None and mask.shape == target.shape:
            target = target.masked_fill(~mask.bool(), pad)
            host = target.cpu()
        if (width := found[0].made.scores.shape[-1]) < classes or not classes:
            raise ValueError(
                f"--loss-terms needs scores over the target's dictionary, and those that "
                f"{self._kind.__name__} is given have {width} classes; for "
                "a classifier, use --criterion sentence_prediction_r3f"
            )
        places, prefix = (host != pad).flatten().nonzero().squeeze(1), self.cfg.ignore_prefix_size
        plan.size = len(target) if self.cfg.sentence_avg else len(places)
        passes = of_one_kind([x.made for x in found])
        passes[0] = passes[0]._replace(reading=plan.read and plan.read(passes[0].output))
        heads = lined_up(plan, passes, target, host, pad, prefix, places, True)
        batch = Batch(plan, heads, 1 if self.cfg.sentence_avg else heads[0].ntokens / len(target))
        batch._states, batch.teachers, alone = states, [], Plan(model, sample)
        for made in (x.made._replace(scores=x.made.scores.detach(), output=None) for x in taught):
            batch.teachers += lined_up(alone, [made], target, host, pad, prefix, places, True)
        return batch

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        """Of the terms alone."""
        plan: Any = batch.plan
        if not losses:
            return {"loss": 0.0, "sample_size": plan.size, "totals": {}}
        backend = self.cfg.loss_backend
        result, totals = batch.score(losses, ignore_index=self.padding_idx, backend=backend)
        return {"loss": result.loss, "sample_size": plan.size, "totals": totals}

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

"""The one criterion class that joins a likelihood to the terms of `--loss-terms`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..adapters.corpora import is_round_robin
from ..adapters.heads import Plan
from ..adapters.model import Teacher, watching_states
from ..adapters.protocols import Model, Sample, Task
from ..functional import RowLoss
from ..metrics import Mean, MeanByGroup, ModelValues
from ._base import Criterion, CriterionConfig, Values
from ._batch import Batch, FusedLoss, Total
from ._chosen_terms import (
    choose_terms,
    flags_of_training_terms,
    idle_text_flags,
    logged_terms,
    needs_one_pass,
    refuse_idle_flags,
)
from ._flags import BackendConfig, flag, read_names
from ._sentences import GenerationReport, refuse_unreported_metric, reports_generation
from ._term import TERMS, Term
from ._term_weights import TermWeightsConfig
from ._weighted_data import DataConfig, build_corpora, data_settings

logger = logging.getLogger(__name__)

_VALUES = {"sample_size", "ntokens", "nsentences", "terms", "logs", "parts", "classes", "targets"}


def loss_terms(default: str | None) -> Any:
    return flag(default, "terms to add, as in r3f,distill; or none")


@dataclass
class LikelihoodConfig(TermWeightsConfig, DataConfig, BackendConfig, CriterionConfig):
    """Each term's flags are added when the criterion is registered."""

    loss_terms: Any = loss_terms(None)
    log_terms: Any = flag(None, "terms to log and not to train on, as in entropy")


class Likelihood(Criterion):
    """A criterion that takes --loss-terms. A subclass implements `run`, `run_teacher` and `score`.

    Its config is a `LikelihoodConfig`, in which the field `loss_terms("r3f")` sets default terms.
    `config` names that class for a subclass that registers with none.

    Attributes:
        terms: those that are on, by name.
        data_flags: the flags for weighted data that were given, which `corpora` serves.
    """

    config: ClassVar[type] = LikelihoodConfig
    communicates = False
    predicts = "tokens"
    """Or classes, numbers or frames."""
    ctc_weight: float | None = None
    """Of its CTC loss, if it has one."""
    reads_output = False
    """Whether it needs each view's own output, which a doubled batch would not give."""
    _logs_unknown_keys = False

    def __init__(self, cfg: LikelihoodConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.terms, self._term_weights = choose_terms(cfg, task)
        self._logged = logged_terms(cfg, task)
        # So that the trainer finds their weights.
        self._trained_terms = nn.ModuleList(self.terms.values())
        for term in (every := [*self.terms.values(), *self._logged.values()]):
            term.check(self)
            self.communicates |= term.communicates
            self.dynamic_graph |= term.dynamic_graph or (self.reads_output and term.views > 1)
            self.statistics = (*self.statistics, *term.statistics)
        if any(term.teacher for term in every):
            self._teacher = Teacher(self.cfg.teacher_path, task, data=self.cfg.teacher_data)
        keys = {key for statistic in self.statistics for key in statistic._log_keys()}
        if taken := self._logged.keys() & (keys | _VALUES):
            raise ValueError(
                f"--log-terms: the criterion has a {min(taken)!r} already; rename the term"
            )
        self.statistics = (*self.statistics, *(Mean(x, optional=True) for x in self._logged))
        self._adopt_statistics()
        if self.terms:
            self.statistics = (*self.statistics, ModelValues(beside=self.statistics))
            named = [f"{name} ({x})" if str(x) else name for name, x in self.terms.items()]
            weights = f", with {self._term_weights}" if str(self._term_weights) else ""
            logger.info(f"the loss has the terms {', '.join(named)}{weights}")
        unnamed = (term for name, term in TERMS.items() if name not in self.terms)
        self._unnamed_terms = [term for term in unnamed if term.is_missed is not Term.is_missed]
        self._views_compared = False

    def _add_reports(self, task: Task) -> None:
        cfg, self.data_flags = self.cfg, data_settings(self.cfg, task)
        by_corpus, generates = "report_by_corpus" in self.data_flags, reports_generation(cfg)
        # The round robin repeats lines, which only the corpora's marks tell apart.
        marked = by_corpus or (generates and is_round_robin(task))
        if self.data_flags or marked:
            self.corpora = build_corpora(self.data_flags, cfg, task, marked)
        if by_corpus:
            nll = MeanByGroup("nll_loss", self.corpora.names, bits=True)
            self.statistics = (*self.statistics, nll)
        if generates:
            corpora = self.corpora if marked else None
            self._generation = GenerationReport(cfg, task, self._sentences, corpora, by_corpus)

    def run(self, plan: Plan) -> Batch:
        """`Batch(plan, heads)`, with heads from `head`, `twin_heads` or `ctc_heads`."""
        raise NotImplementedError

    def run_teacher(self, teacher: Model, plan: Plan) -> Any:
        """Its head."""
        raise NotImplementedError

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        """As for `compute`, with `weight` times its own loss, plus `losses`.

        It also returns `totals`, the `Total` of each of those, which `batch.score` makes.
        """
        raise NotImplementedError

    @classmethod
    def _idle_flags(cls, cfg: Any, training: bool) -> Iterator[tuple[str, str]]:
        yield from super()._idle_flags(cfg, training)
        yield from () if training else flags_of_training_terms(cfg)
        # A user's criterion may read text without saying so.
        if cls.__module__.startswith("fairseq_ext."):
            yield from idle_text_flags(cfg, training)
            if training and not read_names(cfg.loss_terms):
                yield "term_gradients_every", "without --loss-terms; name a term, or leave it out"

    def _check_flags(self, trainer: Any) -> None:
        refuse_idle_flags(getattr(type(self), "__dataclass"), self.cfg, trainer)
        super()._check_flags(trainer)
        metric = trainer.cfg.checkpoint.best_checkpoint_metric
        is_logged = any(metric in statistic._log_keys() for statistic in self.statistics)
        is_built_in = type(self).__module__.startswith("fairseq_ext.")
        if is_built_in and not (is_logged or self._logs_unknown_keys):
            refuse_unreported_metric(self.cfg, trainer)

    def _begin(self, trainer: Any) -> None:
        for term in self.terms.values():
            term.before_training(trainer)
        super()._begin(trainer)

    def _terms_in(self, training: bool) -> tuple[dict[str, Term], dict[str, Term]]:
        """Those that are trained on, and those that are only logged."""
        terms = {name: x for name, x in self.terms.items() if training or x.in_validation}
        return terms, {name: x for name, x in self._logged.items() if training or needs_one_pass(x)}

    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        return self._compute(Plan(model, sample, self.step, separate=self.reads_output), reduction)

    def _compute(self, plan: Plan, reduction: str = "sum") -> Values:
        model, sample = plan.model, plan.sample
        terms, logged = self._terms_in(model.training)
        update = self.step.num_updates if model.training else None
        for name, term in (terms | logged).items():
            plan.views = max(plan.views, term.views)
            term.plan(plan, self._term_weights.at(name, update))
        is_taught = any(term.teacher for term in (terms | logged).values())
        teachers = self._teacher.models(model, self.step.sub_model) if is_taught else ()
        batch = self._run_models(plan, teachers)
        is_weighted = self.data_flags.keys() - {"report_by_corpus"}
        if is_weighted and model.training and not self.step.is_dummy_batch:
            batch.sentence_weights = self.corpora.weights(sample)
        self._warn_once(batch)
        batch.reduction = reduction
        fused, apart = self._losses(batch, terms, update)
        with torch.no_grad():
            watched: dict[str, Any] = {name: term.loss(batch) for name, term in logged.items()}
        of_rows = {
            name: replace(x, weight=0) for name, x in watched.items() if isinstance(x, RowLoss)
        }
        values = self.score(batch, fused | of_rows, 1.0)
        totals = values.pop("totals") | apart
        if unmade := fused.keys() - totals.keys():
            name = min(unmade)
            raise ValueError(
                f"the term {name} gives a {type(fused[name]).__name__}, which a "
                f"likelihood of {self.predicts} cannot make; leave it out"
            )
        for name, value in watched.items():
            total = totals.pop(name) if name in of_rows else _total(name, value, batch)
            count = batch._scored_rows if name in of_rows else len(sample["target"])
            values.update({name: total.plain, f"{name}:weight": count})
        values["loss"] = sum((total.weighted for total in apart.values()), values["loss"])
        for name, term in terms.items():
            values.update(term.log(batch, totals[name].plain if name in totals else None))
        if terms:
            values["terms"] = {name: total.weighted for name, total in totals.items()}
        return {**values, "parts": partial(self._parts, batch, fused, apart)}

    def _run_models(self, plan: Plan, teachers: Sequence[Model]) -> Batch:
        # First, so that their activations are gone before the student's are kept.
        with torch.no_grad():
            taught = [self.run_teacher(teacher, plan) for teacher in teachers]
        watching: Any = watching_states(plan.model) if plan.states else nullcontext({})
        with watching as states:
            batch = self.run(plan)
        batch.teachers, batch._states = taught, states
        return batch

    def _losses(
        self, batch: Batch, terms: Mapping[str, Term], update: int | None
    ) -> tuple[dict[str, FusedLoss], dict[str, Total]]:
        """With their weights: those that the likelihood is to make, and those that are made."""
        fused, apart = dict[str, FusedLoss](), dict[str, Total]()
        for name, term in terms.items():
            loss, weight = term.loss(batch), self._term_weights.at(name, update) * term.scale(batch)
            if isinstance(loss, FusedLoss):
                fused[name] = replace(loss, weight=weight * loss.weight)
            elif batch.reduction == "none":
                raise ValueError(
                    f"the losses of the term {name} are sums over sentences, so it does not work "
                    "with a task that asks for each token's loss (reduce=False)"
                )
            elif term.names_its_losses and isinstance(loss, Mapping):
                own = self._term_weights.weigh(loss, update)
                apart.update({key: Total(weight * value, value) for key, value in own.items()})
            else:
                total = loss if isinstance(loss, Total) else _total(name, loss, batch)
                apart[name] = Total(weight * total.weighted, total.plain)
        return fused, apart

    def _parts(
        self, batch: Batch, fused: Mapping[str, FusedLoss], apart: Mapping[str, Total]
    ) -> dict[str, Tensor]:
        """For --term-gradients-every. One pass has mixed their gradients, so each takes another."""
        return {
            "likelihood": self.score(batch, {}, 1.0)["loss"],
            **{name: self.score(batch, {name: loss}, 0.0)["loss"] for name, loss in fused.items()},
            **{name: total.weighted for name, total in apart.items()},
        }

    def _warn_once(self, batch: Batch) -> None:
        for term in list(self._unnamed_terms):
            if warning := term.is_missed(batch):
                logger.warning(warning)
                self._unnamed_terms.remove(term)
        if len(batch.heads) == 2 and not self._views_compared:
            self._views_compared = True
            first, second = (head.features.detach().float() for head in batch.heads)
            if first.numel() and (first - second).abs().max() <= 1e-6 * first.abs().max():
                logger.warning(
                    "the second view equals the first, so their KL is 0 and the second pass is "
                    "wasted; give the model dropout, a speech model --apply-mask, or r3f a larger "
                    "--eps"
                )


def _total(name: str, loss: Any, batch: Batch) -> Total:
    shape = (len(batch.sample["target"]),)
    if not isinstance(loss, Tensor) or loss.shape not in ((), shape):
        found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(
            f"the term {name} must return one loss per sentence, of shape {shape}, or their sum; "
            f"got {found}"
        )
    return batch.total(loss.to(torch.promote_types(loss.dtype, torch.float32)))

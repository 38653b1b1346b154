"""The one criterion class that joins a likelihood to the terms of `--loss-terms`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch

from ...functional import Terms
from ...metrics import MeanByGroup, ModelValues, Statistic
from .. import Criterion, CriterionConfig, Model, Sample, Task
from .._flags import BackendConfig, changed_flags, flag, read_flags, read_names
from ..terms import (
    CTC_TERMS,
    TERMS,
    DistillConfig,
    ModelLosses,
    ModelLossesConfig,
    Passes,
    R3FConfig,
    RDropConfig,
    Term,
    Values,
    Views,
)
from .weighted_data import DataConfig, build_corpora, data_settings

logger = logging.getLogger(__name__)

TermTable = Mapping[str, type[Term]]


def loss_terms(default: str | None, terms: TermTable = TERMS) -> Any:
    return flag(default, f"terms to add, as in r3f,distill: {', '.join(terms)}, or none")


@dataclass
class LikelihoodConfig(
    ModelLossesConfig,
    DistillConfig,
    RDropConfig,
    R3FConfig,
    DataConfig,
    BackendConfig,
    CriterionConfig,
):
    loss_terms: Any = loss_terms(None)


def with_terms(*own: Statistic, terms: TermTable = TERMS) -> tuple[Statistic, ...]:
    """A likelihood's statistics, and those of every term that it may be given."""
    declared = (*own, *(one for term in terms.values() for one in term.statistics))
    return (*declared, ModelValues(beside=declared))


def _build_terms(cfg: LikelihoodConfig, task: Task, known: TermTable) -> dict[str, Term]:
    names = [name for name in read_names(cfg.loss_terms) if name != "none"]
    for name in names:
        if name in CTC_TERMS and name not in known:
            raise ValueError(f"--loss-terms {name} needs --criterion fused_ctc")
        if name not in known:
            raise ValueError(
                f"--loss-terms names {name!r}, which is not a term; choose from {', '.join(known)}"
            )
    for name, term in known.items():
        # Only a warning, since the task or the model may have a flag of the same name.
        for unused in () if name in names else changed_flags(term.config, cfg):
            logger.warning(f"the criterion ignores {unused}, since {name} is not in --loss-terms")
    terms = {
        name: term(read_flags(term.config, cfg), task)
        for name, term in known.items()
        if name in names
    }
    terms = {name: term for name, term in terms.items() if term.has_weight}
    if {"r3f", "rdrop"} <= terms.keys() and cfg.r3f_include_padding:
        raise ValueError(
            "--r3f-include-padding does not work with rdrop, which shares its KL and leaves "
            "padding out; leave the flag out"
        )
    return terms


class Likelihood(Criterion):
    """A subclass runs the model and scores it. `terms` are those that are on, by name."""

    communicates = False
    known_terms: ClassVar[TermTable] = TERMS
    no_terms: ClassVar[Terms] = Terms()
    reads_output: ClassVar[bool] = False
    """Whether `complete` needs each view's own output, which a doubled batch would not give."""

    def __init__(self, cfg: LikelihoodConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.terms = _build_terms(cfg, task, self.known_terms)
        if self.terms:
            logger.info(f"the loss has the terms {', '.join(self.terms)}")
        two_passes = self.reads_output and bool(self.terms.keys() & {"r3f", "rdrop"})
        self.dynamic_graph |= two_passes or "model" in self.terms
        self._may_warn = "model" not in self.terms
        self.data_flags = data_settings(cfg, task)
        self.is_weighted = bool(self.data_flags.keys() - {"report_by_corpus"})
        if self.data_flags:
            self.corpora = build_corpora(self.data_flags, cfg, task)
        if "report_by_corpus" in self.data_flags:
            by_corpus = MeanByGroup("nll_loss", self.corpora.names, bits=True)
            self.statistics = (*self.statistics, by_corpus)

    def run(self, model: Model, sample: Sample, passes: Passes) -> Views:
        raise NotImplementedError

    def run_teacher(self, teacher: Model, sample: Sample) -> Any:
        raise NotImplementedError

    def score(
        self,
        model: Model,
        sample: Sample,
        views: Views,
        teachers: Sequence[Any],
        terms: Terms,
        reduction: str,
    ) -> Values:
        """What `compute` returns, with the unweighted sums `kl` and `teacher_kl`."""
        raise NotImplementedError

    def complete(self, values: Values, model: Model, sample: Sample, scored: Views) -> None:
        """Add a loss over whole sentences, which no term changes, for each `scored` view."""

    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        active = [term for term in self.terms.values() if model.training or term.in_validation]
        passes, weights = Passes(), self.no_terms
        for term in active:
            term.ask(passes, model, sample, self.step)
        # First, so that their activations are gone before the student's are kept.
        with torch.no_grad():
            teachers = [self.run_teacher(teacher, sample) for teacher in passes.teachers]
        views = self.run(model, sample, passes)
        if self.is_weighted and model.training and not self.step.is_dummy_batch:
            views = replace(views, weights=self.corpora.weights(sample))
        for term in active:
            weights = term.weigh(weights, views)
        values = self.score(model, sample, views, teachers, weights, reduction)
        for term in active:
            values.update(term.report(values, weights, views))
        self.complete(
            values, model, sample, replace(views, scores=views.scores[: weights.scored_views])
        )
        if self._may_warn and ModelLosses.are_supplied(model, views.output):
            self._may_warn = False
            logger.warning(
                f"{type(model).__name__} supplies losses of its own, which are left out; to train "
                "on them, add model to --loss-terms"
            )
        return values

    def around_update(self, update: Callable[[], Any]) -> Any:
        for term in self.terms.values():
            update = partial(term.around_update, update)
        return update()

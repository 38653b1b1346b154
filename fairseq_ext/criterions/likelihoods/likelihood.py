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
from .._flags import BackendConfig, flag, flags_of_others, given_flags, read_flags, read_names
from ..terms import (
    CTC_TERMS,
    JOINT_CTC_TERMS,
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
            joint = ", or for one with a decoder fused_label_smoothed_cross_entropy_with_ctc"
            raise ValueError(
                f"--loss-terms {name} needs --criterion fused_ctc, for a model with no decoder"
                + joint * (name in JOINT_CTC_TERMS)
            )
        if name not in known:
            raise ValueError(
                f"--loss-terms names {name!r}, which is not a term; choose from {', '.join(known)}"
            )
    flags = {name: read_flags(term.config, cfg) for name, term in known.items() if name in names}
    terms = {name: known[name](x, task) for name, x in flags.items() if known[name].has_weight(x)}
    if {"r3f", "rdrop"} <= terms.keys() and cfg.r3f_include_padding:
        raise ValueError(
            "--r3f-include-padding does not work with rdrop, which shares its KL and leaves "
            "padding out; leave the flag out"
        )
    return terms


def _warn_if_equal(views: Views) -> None:
    first, second = (getattr(x, "features", x).detach().float() for x in views.scores)
    if first.numel() and (first - second).abs().max() <= 1e-6 * first.abs().max():
        logger.warning(
            "the second view equals the first, so their KL is 0 and the second pass is wasted; "
            "give the model dropout, or r3f a larger --eps"
        )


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
            described = (f"{name} ({term})" for name, term in self.terms.items())
            logger.info(f"the loss has the terms {', '.join(described)}")
        self._views_compared = False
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

    def before_training(self, trainer: Any) -> None:
        """Refuse the flag of a term that is off, unless it is another's flag of the same name."""
        names, config = read_names(self.cfg.loss_terms), getattr(type(self), "__dataclass")
        for name, term in () if names == ["none"] else self.known_terms.items():
            given = () if name in names else given_flags(term.config, config, self.cfg)
            for unused in (x for x in given if x not in flags_of_others(trainer)):
                raise ValueError(
                    f"--{unused.replace('_', '-')} would do nothing, since {name} is not in "
                    f"--loss-terms; give --loss-terms {','.join([*names, name])}, or leave it out"
                )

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
        if passes.views == 2 and not self._views_compared:
            self._views_compared = True
            _warn_if_equal(views)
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

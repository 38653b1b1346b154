"""The one criterion class that joins a likelihood to the terms of `--loss-terms`."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..adapters.corpora import is_round_robin
from ..adapters.model import Teacher, watching_states
from ..adapters.protocols import Model, Sample, Task
from ..metrics import MeanByGroup, ModelValues
from ._base import Criterion, CriterionConfig, Values
from ._batch import Batch, FusedLoss, Plan, Total
from ._chosen_terms import choose_terms, refuse_idle_flags
from ._flags import BackendConfig, flag, read_names
from ._sentences import GenerationReport
from ._term import TERMS, Term
from ._term_weights import TermWeightsConfig
from ._weighted_data import DataConfig, build_corpora, data_settings

logger = logging.getLogger(__name__)


def loss_terms(default: str | None) -> Any:
    return flag(default, "terms to add, as in r3f,distill; or none")


@dataclass
class LikelihoodConfig(TermWeightsConfig, DataConfig, BackendConfig, CriterionConfig):
    """Each term's flags are added when the criterion is registered."""

    loss_terms: Any = loss_terms(None)


class Likelihood(Criterion):
    """A subclass runs the model and scores it. `terms` are those that are on, by name."""

    config: ClassVar[type] = LikelihoodConfig
    communicates = False
    predicts = "tokens"
    """Or classes, numbers or frames."""
    ctc_weight: float | None = None
    """Of its CTC loss, if it has one."""
    reads_output = False
    """Whether it needs each view's own output, which a doubled batch would not give."""

    def __init__(self, cfg: LikelihoodConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.terms, self._term_weights = choose_terms(cfg, task)
        # So that the trainer finds their weights.
        self._trained_terms = nn.ModuleList(self.terms.values())
        for term in self.terms.values():
            term.check(self)
            self.communicates |= term.communicates
            self.dynamic_graph |= term.dynamic_graph or (self.reads_output and term.views > 1)
            self.statistics = (*self.statistics, *term.statistics)
        if any(term.teacher for term in self.terms.values()):
            self._teacher = Teacher(self.cfg.teacher_path, task, data=self.cfg.teacher_data)
        self.data_flags = data_settings(cfg, task)
        self._add_reports(task)
        if self.terms:
            self.statistics = (*self.statistics, ModelValues(beside=self.statistics))
            named = [f"{name} ({x})" if str(x) else name for name, x in self.terms.items()]
            weights = f", with {self._term_weights}" * bool(str(self._term_weights))
            logger.info(f"the loss has the terms {', '.join(named)}{weights}")
        self._unnamed_terms = [term for name, term in TERMS.items() if name not in self.terms]
        self._views_compared = False

    def _add_reports(self, task: Task) -> None:
        cfg, by_corpus = self.cfg, "report_by_corpus" in self.data_flags
        generates = bool(read_names(getattr(cfg, "report_generation", None)))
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
            self.statistics = (*self.statistics, *self._generation.statistics)

    def run(self, plan: Plan) -> Batch:
        raise NotImplementedError

    def run_teacher(self, teacher: Model, plan: Plan) -> Any:
        """Its head."""
        raise NotImplementedError

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        """As for `compute`, with `weight` times its own loss, and `losses` with their `totals`."""
        raise NotImplementedError

    def before_training(self, trainer: Any) -> None:
        refuse_idle_flags(getattr(type(self), "__dataclass"), self.cfg, trainer)
        if self._generation:
            self._generation.before_training(trainer)

    def compute(self, model: Model, sample: Sample, reduction: str = "sum") -> Values:
        terms = {name: x for name, x in self.terms.items() if model.training or x.in_validation}
        update = self.step.num_updates if model.training else None
        batch = self._run(Plan(model, sample, self.step, separate=self.reads_output), terms, update)
        batch.reduction = reduction
        fused, apart = self._losses(batch, terms, update)
        values = self.score(batch, fused, 1.0)
        totals = values.pop("totals") | apart
        for name in fused.keys() - totals.keys():
            raise ValueError(
                f"the term {name} gives a {type(fused[name]).__name__}, which a likelihood of "
                f"{self.predicts} cannot make; leave it out"
            )
        values["loss"] = sum((total.weighted for total in apart.values()), values["loss"])
        for name, term in terms.items():
            values.update(term.log(batch, totals[name].plain if name in totals else None))
        if terms:
            values["terms"] = {name: total.weighted for name, total in totals.items()}
        return {**values, "parts": partial(self._parts, batch, fused, apart)}

    def _run(self, plan: Plan, terms: Mapping[str, Term], update: int | None) -> Batch:
        model = plan.model
        for name, term in terms.items():
            plan.views = max(plan.views, term.views)
            term.plan(plan, self._term_weights.at(name, update))
        teachers = []
        if any(term.teacher for term in terms.values()):
            # First, so that their activations are gone before the student's are kept.
            with torch.no_grad():
                models = self._teacher.models(model, self.step.sub_model)
                teachers = [self.run_teacher(teacher, plan) for teacher in models]
        watching: Any = watching_states(model) if plan.states else nullcontext({})
        with watching as states:
            batch = self.run(plan)
        batch.teachers, batch._states = teachers, states
        is_weighted = self.data_flags.keys() - {"report_by_corpus"}
        if is_weighted and model.training and not self.step.is_dummy_batch:
            batch.sentence_weights = self.corpora.weights(plan.sample)
        self._warn_once(batch)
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
                    "wasted; give the model dropout, or r3f a larger --eps"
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

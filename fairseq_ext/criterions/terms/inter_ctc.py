"""Intermediate CTC (Lee and Watanabe, 2021): lower layers must be able to transcribe too."""

from dataclasses import dataclass, replace
from typing import Any

from ...metrics import Mean
from .. import Model, Sample, Step, Task
from .._flags import TermConfig, flag, read_names, within
from .term import CtcTerms, Passes, Term, Values, Views


@dataclass
class InterCtcConfig(TermConfig):
    inter_ctc_layers: Any = flag(None, "the layers to score, counted from 1, as in 4,8")
    inter_ctc_weight: Any = flag(0.3, "their share of the CTC loss", within(0, 1))


class InterCtc(Term):
    config = InterCtcConfig
    statistics = (Mean("inter_ctc_loss", bits=True, optional=True),)

    def __init__(self, cfg: InterCtcConfig, task: Task) -> None:
        super().__init__(cfg, task)
        given = cfg.inter_ctc_layers
        names = read_names(str(given) if isinstance(given, int) else given)
        self._layers = sorted({int(name) for name in names if name.isdecimal()} - {0})
        if not names or len(self._layers) != len(names):
            raise ValueError(
                "inter_ctc needs --inter-ctc-layers, different numbers from 1 such as the middle "
                f"layer's, got {given!r}"
            )

    @property
    def has_weight(self) -> bool:
        return self.cfg.inter_ctc_weight > 0

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.layers = self._layers

    def weigh(self, terms: Any, views: Views) -> CtcTerms:
        return replace(terms, layer_weight=self.cfg.inter_ctc_weight)

    def report(self, values: Values, terms: Any, views: Views) -> Values:
        return {"inter_ctc_loss": values["layer_nll"] / terms.scored_views}

"""Intermediate CTC (Lee and Watanabe, 2021): lower layers must be able to transcribe too."""

from dataclasses import dataclass, replace
from typing import Any

from ...metrics import Mean
from .. import Model, Sample, Step, Task, count_layers
from .._flags import TermConfig, flag, number, read_names, within
from .term import CtcTerms, Passes, Term, Values, Views


@dataclass
class InterCtcConfig(TermConfig):
    inter_ctc_layers: Any = flag(None, "the layers to score, from 1, as in 4,8; else the middle")
    inter_ctc_weight: Any = number(0.3, "their share of the CTC loss", within(0, 1))


class InterCtc(Term):
    config = InterCtcConfig
    statistics = (Mean("inter_ctc_loss", bits=True, optional=True),)

    def __init__(self, cfg: InterCtcConfig, task: Task) -> None:
        super().__init__(cfg, task)
        given = cfg.inter_ctc_layers
        names = read_names(str(given) if isinstance(given, int) else given)
        self._layers = sorted({int(name) for name in names if name.isdecimal()} - {0})
        if len(self._layers) != len(names):
            raise ValueError(
                f"--inter-ctc-layers takes different numbers from 1, as in 4,8, got {given!r}"
            )

    @staticmethod
    def has_weight(cfg: InterCtcConfig) -> bool:
        return cfg.inter_ctc_weight > 0

    def __str__(self) -> str:
        layers = f"layers {self._layers}" if self._layers else "the middle layer"
        return f"weight {self.cfg.inter_ctc_weight:g}, {layers}"

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        self._layers = self._layers or [max(1, count_layers(model) // 2)]
        passes.layers = self._layers

    def weigh(self, terms: Any, views: Views) -> CtcTerms:
        return replace(terms, layer_weight=self.cfg.inter_ctc_weight)

    def report(self, values: Values, terms: Any, views: Views) -> Values:
        return {"inter_ctc_loss": values["layer_nll"] / terms.scored_views}

"""CR-CTC (Yao et al., 2024): two differently masked views, each of which teaches the other."""

from dataclasses import dataclass, replace
from typing import Any

from ...metrics import Mean
from .. import Model, Sample, Step
from .._flags import TermConfig, number, within
from .term import CtcTerms, Passes, Term, Values, Views


@dataclass
class CrCtcConfig(TermConfig):
    cr_ctc_weight: Any = number(0.2, "weight of the KL term; 0 skips the second view", within())
    cr_ctc_warmup: Any = number(2000.0, "updates over which that weight rises from 0", within())
    cr_ctc_mask_factor: Any = number(1.0, "multiplies the model's time masking", within())


class CrCtc(Term):
    config = CrCtcConfig
    statistics = (Mean("cr_ctc_kl", bits=True, optional=True),)

    @staticmethod
    def has_weight(cfg: CrCtcConfig) -> bool:
        return cfg.cr_ctc_weight > 0

    def __str__(self) -> str:
        cfg = self.cfg
        return (
            f"weight {cfg.cr_ctc_weight:g} after {cfg.cr_ctc_warmup:g} updates, mask factor "
            f"{cfg.cr_ctc_mask_factor:g}"
        )

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.views, passes.same_masks = 2, False
        passes.mask_factor = self.cfg.cr_ctc_mask_factor
        warmup = self.cfg.cr_ctc_warmup
        self._ramp = min(step.num_updates / warmup, 1) if warmup else 1

    def weigh(self, terms: Any, views: Views) -> CtcTerms:
        weight = self.cfg.cr_ctc_weight * self._ramp
        return replace(terms, scored_views=2, view_share=0.5, consistency_weight=weight)

    def report(self, values: Values, terms: Any, views: Views) -> Values:
        return {"cr_ctc_kl": values["consistency"]}

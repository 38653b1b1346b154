"""R-Drop (Liang et al., 2021): two dropout views, both scored, must agree."""

from dataclasses import dataclass, replace
from typing import Any

from ...functional import Terms
from ...metrics import Mean
from .. import Model, Sample, Step
from .._flags import TermConfig, number, within
from .term import Passes, Term, Values, Views


@dataclass
class RDropConfig(TermConfig):
    rdrop_alpha: Any = number(1.0, "weight of the KL term; 0 skips the second pass", within())


class RDrop(Term):
    """With the flag and the scale of fairseq's main branch."""

    config = RDropConfig
    statistics = (Mean("rdrop_kl_loss", bits=True, optional=True),)

    @staticmethod
    def has_weight(cfg: RDropConfig) -> bool:
        return cfg.rdrop_alpha > 0

    def __str__(self) -> str:
        return f"alpha {self.cfg.rdrop_alpha:g}"

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.views, passes.same_masks = 2, False

    def weigh(self, terms: Terms, views: Views) -> Terms:
        return replace(terms, scored_views=2, kl_weight=terms.kl_weight + self.cfg.rdrop_alpha / 2)

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        return {"rdrop_kl_loss": values["kl"] / 2}

"""R-Drop (Liang et al., 2021): two dropout views, both scored, must agree."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from ...functional import Terms
from ...metrics import Mean
from .. import Model, Sample, Step, Task
from .._flags import TermConfig, flag, within
from .term import Passes, Term, Values, Views

logger = logging.getLogger(__name__)


@dataclass
class RDropConfig(TermConfig):
    rdrop_alpha: Any = flag(0.0, "weight of the KL term; 0 skips the second pass", within())


class RDrop(Term):
    """With the flag and the scale of fairseq's main branch."""

    config = RDropConfig
    statistics = (Mean("rdrop_kl_loss", bits=True, optional=True),)

    def __init__(self, cfg: RDropConfig, task: Task) -> None:
        super().__init__(cfg, task)
        if not self.has_weight:
            logger.warning("--rdrop-alpha is 0, so R-Drop is off; give it a weight, such as 1")

    @property
    def has_weight(self) -> bool:
        return self.cfg.rdrop_alpha > 0

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.views = 2

    def weigh(self, terms: Terms, views: Views) -> Terms:
        return replace(terms, scored_views=2, kl_weight=terms.kl_weight + self.cfg.rdrop_alpha / 2)

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        return {"rdrop_kl_loss": values["kl"] / 2}

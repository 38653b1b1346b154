"""R3F (Aghajanyan et al., 2020): a view with noise on its input must agree with the clean one."""

from dataclasses import dataclass, replace
from typing import Any

from ...functional import Terms
from ...metrics import Mean
from .. import Model, Noise, Sample, Step
from .._flags import TermConfig, choice, flag, within
from .term import Passes, Term, Values, Views


@dataclass
class R3FConfig(TermConfig):
    eps: Any = flag(1e-5, "the noise's standard deviation, or its bound if uniform", within())
    r3f_lambda: Any = flag(1.0, "weight of the KL term; 0 skips the noised pass", within())
    noise_type: Any = choice(("normal", "uniform"), "the noise's distribution")
    r3f_include_padding: bool = flag(False, "count the KL at padding too, as the original does")
    r3f_normalize: Any = choice(("batch", "token"), "the scale of the KL term")


class R3F(Term):
    config = R3FConfig
    statistics = (Mean("symm_kl", optional=True),)

    @property
    def has_weight(self) -> bool:
        return self.cfg.r3f_lambda > 0

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.views, passes.noise = 2, Noise(step, self.cfg.eps, self.cfg.noise_type)

    def weigh(self, terms: Terms, views: Views) -> Terms:
        weight = terms.kl_weight + self.cfg.r3f_lambda * self._scale(views)
        return replace(terms, kl_weight=weight, kl_on_ignored=self.cfg.r3f_include_padding)

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        return {"symm_kl": values["kl"] * self._scale(views)}

    def _scale(self, views: Views) -> float:
        return views.size_per_sentence if self.cfg.r3f_normalize == "batch" else 1.0

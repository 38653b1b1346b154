"""R3F (Aghajanyan et al., 2020): a view with noise on its input must agree with the clean one."""

from dataclasses import dataclass, replace
from typing import Any

from ...functional import Terms
from ...metrics import Mean
from .. import Model, Noise, Sample, Step, Task
from .._flags import TermConfig, choice, flag, number, read_number, within
from .term import Passes, Term, Values, Views

# The original's lambda grows with the sentences' length. This does not; see docs/benchmarks.md.
WEIGHT_PER_POSITION = 0.1


@dataclass
class R3FConfig(TermConfig):
    eps: Any = flag("10%", "the noise's size: a number, or a percentage of the input's own size")
    r3f_lambda: Any = number(None, "the original's weight of the KL term; 0 turns it off", within())
    noise_type: Any = choice(("normal", "uniform"), "the noise's distribution")
    r3f_include_padding: bool = flag(False, "count the KL at padding too, as the original does")
    r3f_normalize: Any = choice(("batch", "token"), "the scale of --r3f-lambda")


class R3F(Term):
    config = R3FConfig
    statistics = (Mean("symm_kl", optional=True),)

    def __init__(self, cfg: R3FConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._relative = str(cfg.eps).endswith("%")
        size = read_number("--eps", str(cfg.eps).removesuffix("%"))
        within()("--eps", size)
        self._eps = size / 100 if self._relative else size
        self._weight = WEIGHT_PER_POSITION if cfg.r3f_lambda is None else cfg.r3f_lambda
        self._scaled = cfg.r3f_lambda is not None and cfg.r3f_normalize == "batch"

    @staticmethod
    def has_weight(cfg: R3FConfig) -> bool:
        return cfg.r3f_lambda != 0

    def __str__(self) -> str:
        scale = "times sample_size / sentences" if self._scaled else "per position"
        eps = f"{100 * self._eps:g}% of the input" if self._relative else f"{self._eps:g}"
        return f"weight {self._weight:g} {scale}, {self.cfg.noise_type} noise with eps {eps}"

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.views, passes.noise = 2, Noise(step, self._eps, self.cfg.noise_type, self._relative)

    def weigh(self, terms: Terms, views: Views) -> Terms:
        weight = terms.kl_weight + self._weight * self._scale(views)
        return replace(terms, kl_weight=weight, kl_on_ignored=self.cfg.r3f_include_padding)

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        return {"symm_kl": values["kl"] * self._scale(views)}

    def _scale(self, views: Views) -> float:
        return views.size_per_sentence if self._scaled else 1.0

"""R3F (Aghajanyan et al., 2020): a view with noise on its input must agree with the clean one."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...adapters.heads import Plan
from ...adapters.protocols import Task
from ...adapters.trainer import Noise
from ...metrics import Mean
from .._base import Values
from .._batch import Batch, ViewsKL
from .._flags import choice, flag, number, read_number, within
from .._likelihood import Likelihood
from .._registry import register_term
from .._term import Term

# The original's lambda grows with the sentences' length. This does not; see docs/benchmarks.md.
WEIGHT_PER_POSITION = 0.1


@dataclass
class R3FConfig:
    eps: Any = flag(
        "10%",
        "the noise's standard deviation, or its bound if uniform: a number, or a percentage of "
        "the input's root mean square",
    )
    r3f_lambda: Any = number(None, "the original's weight of the KL term; 0 turns it off", within())
    noise_type: Any = choice(("normal", "uniform"), "the noise's distribution")
    r3f_include_padding: bool = flag(False, "count the KL at padding too, as the original does")
    r3f_normalize: Any = choice(("batch", "token"), "the scale of --r3f-lambda")


@register_term("r3f", views=2, dataclass=R3FConfig)
class R3F(Term):
    statistics = (Mean("symm_kl", optional=True),)
    communicates = False

    def __init__(self, cfg: R3FConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._relative = str(cfg.eps).endswith("%")
        size = read_number("--eps", str(cfg.eps).removesuffix("%"))
        within()("--eps", size)
        self._eps = size / 100 if self._relative else size
        self._weight = WEIGHT_PER_POSITION if cfg.r3f_lambda is None else cfg.r3f_lambda
        self._by_length = cfg.r3f_lambda is not None and cfg.r3f_normalize == "batch"

    @staticmethod
    def is_on(cfg: R3FConfig) -> bool:
        return cfg.r3f_lambda != 0

    def __str__(self) -> str:
        scale = "times sample_size / sentences" if self._by_length else "per position"
        eps = f"{100 * self._eps:g}% of the input" if self._relative else f"{self._eps:g}"
        return f"weight {self._weight:g} {scale}, {self.cfg.noise_type} noise with eps {eps}"

    def check(self, criterion: Likelihood) -> None:
        if self.cfg.r3f_include_padding and criterion.predicts == "frames":
            raise ValueError("--r3f-include-padding is for text; leave it out with fused_ctc")
        if self.cfg.r3f_include_padding and "rdrop" in criterion.terms:
            raise ValueError(
                "--r3f-include-padding does not work with rdrop, which shares its KL and leaves "
                "padding out; leave the flag out"
            )

    def before_training(self, trainer: Any) -> None:
        if self.cfg.r3f_include_padding and hasattr(trainer.task, "label_dictionary"):
            raise ValueError(
                "--r3f-include-padding would do nothing, since a classifier scores no padding; "
                "leave it out"
            )

    def plan(self, plan: Plan, weight: float) -> None:
        plan.noise = Noise(plan.step, self._eps, self.cfg.noise_type, self._relative)

    def loss(self, batch: Batch) -> ViewsKL:
        return ViewsKL(on_padding=self.cfg.r3f_include_padding)

    def scale(self, batch: Batch) -> float:
        return self._weight * self._length(batch)

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"symm_kl": total * self._length(batch)}

    def _length(self, batch: Batch) -> float:
        return batch.size_per_sentence if self._by_length else 1.0

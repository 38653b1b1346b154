"""R-Drop (Liang et al., 2021): two dropout views, both scored, must agree."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...adapters.heads import Plan
from ...metrics import Mean
from .._base import Values
from .._batch import Batch, ViewsKL
from .._flags import number, within
from .._registry import register_term
from .._term import Term


@dataclass
class RDropConfig:
    rdrop_alpha: Any = number(1.0, "weight of the KL term; 0 skips the second pass", within())


@register_term("rdrop", views=2, dataclass=RDropConfig)
class RDrop(Term):
    """With the flag and the scale of fairseq's main branch."""

    statistics = (Mean("rdrop_kl_loss", bits=True, optional=True),)
    communicates = False

    @staticmethod
    def is_on(cfg: RDropConfig) -> bool:
        return cfg.rdrop_alpha > 0

    def __str__(self) -> str:
        return f"alpha {self.cfg.rdrop_alpha:g}"

    def plan(self, plan: Plan, weight: float) -> None:
        plan.scored_views, plan.same_masks = 2, False

    def loss(self, batch: Batch) -> ViewsKL:
        return ViewsKL(weight=self.cfg.rdrop_alpha / 2)

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"rdrop_kl_loss": total / 2}

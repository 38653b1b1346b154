"""CR-CTC (Yao et al., 2024): two differently masked views, each of which teaches the other."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...adapters.heads import Plan
from ...functional import Terms, linear_objective
from ...metrics import Mean
from .._base import Values
from .._batch import Batch, Total
from .._flags import number, within
from .._likelihood import Likelihood
from .._registry import register_term
from .._term import Term


@dataclass
class CrCtcConfig:
    cr_ctc_weight: Any = number(0.2, "weight of the KL term; 0 skips the second view", within())
    cr_ctc_warmup: Any = number(2000.0, "updates over which that weight rises from 0", within())
    # The paper's is 2.5, over SpecAugment. fairseq's recipes already mask about half the frames.
    cr_ctc_mask_factor: Any = number(1.0, "multiplies the model's time masking", within())


def masks_frames(model: Any) -> bool:
    """True too for a model that has not fairseq's settings, and may mask in its own way."""
    settings = [vars(module) for module in model.modules()]
    rates = [x[name] for x in settings for name in ("mask_prob", "mask_channel_prob") if name in x]
    return not any(x.get("apply_mask") is False for x in settings) and (any(rates) or not rates)


@register_term("cr_ctc", views=2, dataclass=CrCtcConfig)
class CrCtc(Term):
    statistics = (Mean("cr_ctc_kl", bits=True, optional=True),)
    communicates = False

    @staticmethod
    def is_on(cfg: CrCtcConfig) -> bool:
        return cfg.cr_ctc_weight > 0

    def __str__(self) -> str:
        cfg = self.cfg
        return (
            f"weight {cfg.cr_ctc_weight:g} after {cfg.cr_ctc_warmup:g} updates, mask factor "
            f"{cfg.cr_ctc_mask_factor:g}"
        )

    def check(self, criterion: Likelihood) -> None:
        if criterion.predicts != "frames":
            raise ValueError(
                "--loss-terms cr_ctc needs --criterion fused_ctc, for a model with no decoder"
            )
        if "rdrop" in criterion.terms:
            raise ValueError("rdrop and cr_ctc each weigh two scored views their way; choose one")
        self._backend, self._noised = criterion.cfg.loss_backend, "r3f" in criterion.terms

    def before_training(self, trainer: Any) -> None:
        if not (self._noised or masks_frames(trainer.get_model())):
            raise ValueError(
                "cr_ctc compares two differently masked views, and the model masks nothing; give "
                "--apply-mask and a --mask-prob above 0 (in Hydra, model.apply_mask=true)"
            )

    def plan(self, plan: Plan, weight: float) -> None:
        plan.scored_views, plan.view_share, plan.same_masks = 2, 0.5, False
        plan.mask_factor = self.cfg.cr_ctc_mask_factor

    def loss(self, batch: Batch) -> Total:
        # A teacher gets no gradient, which is the stopped one that CR-CTC asks for.
        a, b = (
            linear_objective(
                [own.features],
                own.weight,
                None,
                bias=own.bias,
                terms=Terms(teacher_weight=0.5),
                teachers=[(other.features, other.weight, other.bias)],
                position_weight=batch.position_weight,
                reduction="sum",
                backend=self._backend,
            )
            for own, other in (batch.positions, batch.positions[::-1])
        )
        return Total(a.loss + b.loss, (a.teacher_kl + b.teacher_kl) / 2)

    def scale(self, batch: Batch) -> float:
        warmup, updates = self.cfg.cr_ctc_warmup, batch.plan.step.num_updates
        return self.cfg.cr_ctc_weight * (min(updates / warmup, 1) if warmup else 1)

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"cr_ctc_kl": total}

"""Intermediate CTC (Lee and Watanabe, 2021): lower layers must be able to transcribe too."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...adapters.heads import Plan
from ...adapters.model import count_layers
from ...adapters.protocols import Task
from ...metrics import Mean
from .._base import Values
from .._batch import Alignments, Batch
from .._flags import flag, number, read_names, within
from .._likelihood import Likelihood
from .._registry import register_term
from .._term import Term


@dataclass
class InterCtcConfig:
    inter_ctc_layers: Any = flag(None, "the layers to score, from 1, as in 4,8; else the middle")
    inter_ctc_weight: Any = number(0.3, "their share of the CTC loss", within(0, 1))


@register_term("inter_ctc", dataclass=InterCtcConfig)
class InterCtc(Term):
    """Layers count by their place in the model. One that LayerDrop skips hands its input on."""

    statistics = (Mean("inter_ctc_loss", bits=True, optional=True),)
    communicates = False

    def __init__(self, cfg: InterCtcConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.weight_range, given = (0, 1 / cfg.inter_ctc_weight), cfg.inter_ctc_layers
        names = read_names(str(given) if isinstance(given, int) else given)
        self._layers = sorted({int(name) for name in names if name.isdecimal()} - {0})
        if len(self._layers) != len(names):
            raise ValueError(
                f"--inter-ctc-layers takes different numbers from 1, as in 4,8, got {given!r}"
            )

    @staticmethod
    def is_on(cfg: InterCtcConfig) -> bool:
        return cfg.inter_ctc_weight > 0

    def __str__(self) -> str:
        layers = f"layers {self._layers}" if self._layers else "the middle layer"
        return f"weight {self.cfg.inter_ctc_weight:g}, {layers}"

    def check(self, criterion: Likelihood) -> None:
        if criterion.ctc_weight is None:
            raise ValueError(
                "--loss-terms inter_ctc needs --criterion fused_ctc, for a model with no decoder, "
                "or for one with a decoder fused_label_smoothed_cross_entropy_with_ctc"
            )
        if not criterion.ctc_weight:
            raise ValueError("inter_ctc takes a share of the CTC loss; raise --ctc-weight from 0")

    def plan(self, plan: Plan, weight: float) -> None:
        plan.layers = self._layers = self._layers or [max(1, count_layers(plan.model) // 2)]
        plan.last_layer_share = max(0, 1 - weight * self.cfg.inter_ctc_weight)

    def loss(self, batch: Batch) -> Alignments:
        layers = [features for head in batch.ctc_heads for features in head.layers]
        return Alignments(layers, self.cfg.inter_ctc_weight / len(self._layers))

    def log(self, batch: Batch, total: Tensor) -> Values:
        return {"inter_ctc_loss": total / (len(self._layers) * len(batch.ctc_heads))}

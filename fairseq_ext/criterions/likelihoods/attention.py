"""Smoothed tokens, and supervised attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...adapters.protocols import Model, Sample
from ...metrics import Mean
from .._base import Values
from .._batch import Batch, FusedLoss
from .._flags import flag, within
from .tokens import BESIDE_THE_LOSS, TokenConfig, TokenCriterion


@dataclass
class AlignmentConfig(TokenConfig):
    alignment_lambda: float = flag(0.05, "weight of the alignment loss", within())


def _alignment_loss(
    model: Model, output: Any, sample: Sample, weights: Tensor | None
) -> Tensor | float:
    """-Σ weight × log attention, over the aligned pairs. Validation data usually has none."""
    pairs = sample.get("alignments")
    if pairs is None or not len(pairs):
        return 0.0
    attention = output[1].get("attn") if isinstance(output[1], dict) else None
    if not isinstance(attention, list) or not attention or attention[0] is None:
        raise ValueError(
            "this criterion needs a model that returns its attention, such as transformer_align, "
            f"which {type(model).__name__} does not; use --criterion "
            "fused_label_smoothed_cross_entropy"
        )
    # The batch numbers its target positions straight through all sentences.
    source, target = pairs.unbind(1)
    aligned = attention[0].flatten(0, 1)[target, source]
    shares = sample["align_weights"].float()
    shares = shares if weights is None else shares * weights[target // attention[0].shape[1]]
    return -(aligned.log() * shares).sum()


class LossWithoutAlignment(Mean):
    """Stock logs `loss` without the alignment term."""

    def encode(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return super().encode({**values, "loss": values["loss"] - values["weighted_alignment"]})


class TokensWithAlignment(TokenCriterion):
    statistics = (
        LossWithoutAlignment("loss", bits=True),
        *BESIDE_THE_LOSS,
        Mean("alignment_loss", bits=True),
    )
    reads_output = True

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        values, model, sample = super().score(batch, losses, weight), batch.model, batch.sample
        total = sum(
            _alignment_loss(model, x.output, sample, batch.sentence_weights) for x in batch.scored
        )
        weighted = weight * self.cfg.alignment_lambda * total
        return {
            **values,
            # Unreduced, every token gets the whole of it, as in stock.
            "loss": values["loss"] + weighted,
            "weighted_alignment": weighted,
            "alignment_loss": total / len(batch.scored),
        }

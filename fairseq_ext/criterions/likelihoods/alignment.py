"""Smoothed tokens, and supervised attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...metrics import Mean
from .. import Model, Sample
from .._flags import flag, within
from ..terms import Values, Views
from .likelihood import with_terms
from .smoothed import BESIDE_THE_LOSS, SmoothedConfig, SmoothedTokens


@dataclass
class AlignmentConfig(SmoothedConfig):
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
        return super().encode({**values, "loss": values["unaligned_loss"]})


class TokensWithAlignment(SmoothedTokens):
    statistics = with_terms(
        LossWithoutAlignment("loss", bits=True), *BESIDE_THE_LOSS, Mean("alignment_loss", bits=True)
    )
    reads_output = True

    def complete(self, values: Values, model: Model, sample: Sample, scored: Views) -> None:
        alignment = sum(
            _alignment_loss(model, head.output, sample, scored.weights) for head in scored.scores
        )
        values.update(
            # Unreduced, every token gets the whole of it, as in stock.
            loss=values["loss"] + self.cfg.alignment_lambda * alignment,
            unaligned_loss=values["loss"],
            alignment_loss=alignment / len(scored.scores),
        )

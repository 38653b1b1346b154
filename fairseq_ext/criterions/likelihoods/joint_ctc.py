"""Smoothed tokens from the decoder, and CTC on the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...metrics import Mean
from .. import Head, Model, Sample
from .._flags import flag, within
from ..terms import Values
from .likelihood import with_terms
from .smoothed import BESIDE_THE_LOSS, SmoothedConfig, SmoothedTokens


@dataclass
class JointCtcConfig(SmoothedConfig):
    ctc_weight: float = flag(1.0, "weight of the encoder's CTC loss", within())


def _ctc_losses(model: Model, output: Any, sample: Sample) -> Tensor:
    """One per sentence."""
    if not hasattr(model, "get_ctc_output"):
        raise ValueError(
            f"this criterion needs a model with a CTC output, such as s2t_transformer, which "
            f"{type(model).__name__} lacks; use --criterion fused_label_smoothed_cross_entropy"
        )
    log_probs, lengths = model.get_ctc_output(output, sample)
    target, target_lengths = model.get_ctc_target(sample)
    return F.ctc_loss(
        log_probs, target, lengths, target_lengths, reduction="none", zero_infinity=True
    )


class TokensWithCtc(SmoothedTokens):
    statistics = with_terms(Mean("loss", bits=True), *BESIDE_THE_LOSS, Mean("ctc_loss", bits=True))
    reads_output = True

    def complete(
        self, values: Values, model: Model, sample: Sample, scored: Sequence[Head]
    ) -> None:
        loss, values["ctc_loss"] = values["loss"], 0.0
        if self.cfg.ctc_weight:
            each = [_ctc_losses(model, head.output, sample) for head in scored]
            ctc = self.cfg.ctc_weight * torch.stack(each).sum(0)
            # Unreduced, every token gets the whole of its sentence's, as stock adds them.
            added = ctc[:, None] if loss.dim() else ctc.sum()
            values.update(loss=loss + added, ctc_loss=ctc / len(scored))

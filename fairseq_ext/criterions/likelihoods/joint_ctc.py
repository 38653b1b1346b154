"""Smoothed tokens from the decoder, and CTC on the encoder."""

from dataclasses import dataclass
from typing import Any

import torch

from ...functional import linear_ctc_loss
from ...metrics import Mean
from .. import Model, Sample, Task
from .._flags import flag, within
from ..terms import Values, Views
from .clips import TOO_SHORT, Clips
from .likelihood import with_terms
from .smoothed import BESIDE_THE_LOSS, SmoothedConfig, SmoothedTokens


@dataclass
class JointCtcConfig(SmoothedConfig):
    ctc_weight: float = flag(1.0, "weight of the encoder's CTC loss", within())


class TokensWithCtc(SmoothedTokens):
    statistics = with_terms(
        Mean("loss", bits=True), *BESIDE_THE_LOSS, Mean("ctc_loss", bits=True), TOO_SHORT
    )
    reads_output = True

    def __init__(self, cfg: JointCtcConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._clips = Clips(task)

    def complete(self, values: Values, model: Model, sample: Sample, scored: Views) -> None:
        loss, weight, values["ctc_loss"] = values["loss"], self.cfg.ctc_weight, 0.0
        if not weight:
            return
        heads = [self.encoder_ctc_head(model, head.output, sample) for head in scored.scores]
        target, sizes = map(self.on_host, model.get_ctc_target(sample))
        how: Any = {"reduction": "none" if loss.dim() else "sum", "zero_infinity": True}
        how["utterance_weight"] = scored.weights
        each = [
            linear_ctc_loss(x.features, x.weight, target, x.lengths, sizes, bias=x.bias, **how)
            for x in heads
        ]
        ctc = weight * torch.stack([result.loss for result in each]).sum(0)
        values.update(
            self._clips.count_short(
                each[0].too_short, sample, model.training, "it has no CTC loss"
            ),
            # Unreduced, every token gets the whole of its sentence's, as stock adds them.
            loss=loss + (ctc[:, None] if loss.dim() else ctc),
            ctc_loss=weight * sum(result.nll for result in each) / len(each),
        )

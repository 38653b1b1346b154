"""Smoothed tokens from the decoder, and CTC on the encoder."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...functional import CtcOutput, linear_ctc_loss
from ...metrics import Mean
from .. import Model, Sample, Task, keeping_layers
from .._flags import flag, within
from ..terms import JOINT_CTC_TERMS, CtcTerms, InterCtcConfig, Passes, Values, Views
from .clips import TOO_SHORT, Clips
from .likelihood import loss_terms, with_terms
from .smoothed import BESIDE_THE_LOSS, SmoothedConfig, SmoothedTokens


@dataclass
class JointCtcConfig(InterCtcConfig, SmoothedConfig):
    loss_terms: Any = loss_terms(None, JOINT_CTC_TERMS)
    ctc_weight: float = flag(1.0, "weight of the encoder's CTC loss", within())


class TokensWithCtc(SmoothedTokens):
    statistics = with_terms(
        Mean("loss", bits=True),
        *BESIDE_THE_LOSS,
        Mean("ctc_loss", bits=True),
        TOO_SHORT,
        terms=JOINT_CTC_TERMS,
    )
    known_terms, no_terms = JOINT_CTC_TERMS, CtcTerms()
    reads_output = True

    def __init__(self, cfg: JointCtcConfig, task: Task) -> None:
        super().__init__(cfg, task)
        if "inter_ctc" in self.terms and not cfg.ctc_weight:
            raise ValueError("inter_ctc takes a share of the CTC loss; raise --ctc-weight from 0")
        self._clips = Clips(task)

    def run(self, model: Model, sample: Sample, passes: Passes) -> Views:
        with keeping_layers(model, passes.layers) if passes.layers else nullcontext():
            return super().run(model, sample, passes)

    def score(
        self,
        model: Model,
        sample: Sample,
        views: Views,
        teachers: Sequence[Any],
        terms: Any,
        reduction: str,
    ) -> Values:
        values, weight = (
            super().score(model, sample, views, teachers, terms, reduction),
            self.cfg.ctc_weight,
        )
        if not weight:
            return {**values, "ctc_loss": 0.0}
        scored = views.scores[: terms.scored_views]
        heads = [self.encoder_ctc_head(model, view.output, sample) for view in scored]
        target, sizes = map(self.on_host, model.get_ctc_target(sample))
        how: Any = {
            "reduction": reduction,
            "zero_infinity": True,
            "utterance_weight": views.weights,
        }

        def align(features: Any, x: Any) -> CtcOutput:
            return linear_ctc_loss(features, x.weight, target, x.lengths, sizes, bias=x.bias, **how)

        last = [align(head.features, head) for head in heads]
        ctc = (1 - terms.layer_weight) * torch.stack([result.loss for result in last]).sum(0)
        if layers := len(heads[0].layers):
            lower = [align(features, head) for head in heads for features in head.layers]
            ctc = ctc + terms.layer_weight * sum(result.loss for result in lower) / layers
            values["layer_nll"] = sum(result.nll.sum() for result in lower) / layers
        short = last[0].too_short
        return {
            **values,
            **self._clips.count_short(short, sample, model.training, "it has no CTC loss"),
            # Unreduced, every token gets the whole of its sentence's, as stock adds them.
            "loss": values["loss"] + weight * (ctc[:, None] if ctc.dim() else ctc),
            "ctc_loss": weight * sum(result.nll for result in last) / len(last),
        }

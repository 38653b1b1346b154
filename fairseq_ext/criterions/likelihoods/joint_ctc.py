"""Smoothed tokens from the decoder, and CTC on the encoder."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...adapters.heads import Plan, encoder_ctc_head
from ...adapters.protocols import Task
from ...metrics import Mean
from .._base import Values
from .._batch import Batch, FusedLoss
from .._flags import flag, within
from .alignments import align
from .clips import TOO_SHORT, Clips
from .tokens import TokenConfig, TokenCriterion


@dataclass
class JointCtcConfig(TokenConfig):
    ctc_weight: float = flag(1.0, "weight of the encoder's CTC loss", within())


class TokensWithCtc(TokenCriterion):
    statistics = (*TokenCriterion.statistics, Mean("ctc_loss", bits=True), TOO_SHORT)
    reads_output = True

    def __init__(self, cfg: JointCtcConfig, task: Task) -> None:
        self.ctc_weight = cfg.ctc_weight
        super().__init__(cfg, task)
        self._clips = Clips(task)

    def run(self, plan: Plan) -> Batch:
        batch = super().run(plan)
        batch.ctc_heads = [
            encoder_ctc_head(plan.model, head.output, plan.sample, head._layer_states)
            for head in batch.scored
            if self.ctc_weight
        ]
        return batch

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        values, model, sample = super().score(batch, losses, weight), batch.model, batch.sample
        if not self.ctc_weight:
            return {**values, "ctc_loss": 0.0}
        target, sizes = map(self.on_host, model.get_ctc_target(sample))
        labels, backend = (target, sizes), self.cfg.loss_backend
        ctc = align(batch, losses, labels, weight=weight, factor=self.ctc_weight, backend=backend)
        return {
            **values,
            **self._clips.count_short(ctc.too_short, sample, model.training, "it has no CTC loss"),
            # Unreduced, every token gets the whole of its sentence's, as stock adds them.
            "loss": values["loss"] + (ctc.loss[:, None] if ctc.loss.dim() else ctc.loss),
            "totals": values["totals"] | ctc.totals,
            "ctc_loss": self.ctc_weight * ctc.nll,
        }

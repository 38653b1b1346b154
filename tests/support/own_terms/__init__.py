"""A user's terms and likelihood. As in most such modules, fairseq is imported first."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion

from fairseq_ext.criterions import (
    Alignments,
    CriterionConfig,
    Term,
    TokenCriterion,
    flag,
    register_term,
    within,
)


def of_logits(logits):
    """It changes if the logits are shifted, so log-probabilities in their place would show."""
    log_p = logits.log_softmax(-1)
    return (log_p.exp() * log_p).sum(-1) + 0.1 * logits.logsumexp(-1).square()


@register_term("confidence")
def confidence(rows):
    return of_logits(rows.logits)


def of_everything(logits, second, teacher, own):
    mixed = (second.softmax(-1) - teacher.softmax(-1)) * logits.tanh()
    return mixed.sum(-1) * own


def places(batch):
    head = batch.heads[0]
    shape = head.features.shape[:2] if hasattr(head, "lengths") else batch.sample["target"].shape
    values = torch.arange(shape.numel(), device=head.features.device).view(shape) % 5 + 1.0
    return {
        "own": values[:, 0]
        if hasattr(batch.model, "classification_heads") and shape[1] == 1
        else values
    }


@register_term("everything", views=2, teacher=True, inputs=places)
def everything(rows):
    return of_everything(rows.logits, rows.second_logits, rows.teacher_logits, rows.inputs["own"])


@dataclass
class MarginConfig:
    margin_size: float = flag(1.0, "how far the target must lead", within())
    margin_cap: float | None = None


@register_term("margin", dataclass=MarginConfig)
def margin(rows, cfg):
    gaps = rows.logits - rows.logits.gather(1, rows.target[:, None])
    return (gaps + cfg.margin_size).clamp(0, cfg.margin_cap).mean(-1)


@register_term("states", on="batch")
def states(batch):
    return batch.encoder_states.mean()[:, :3].sum(-1).square()


@register_term("decoded", on="batch")
def decoded(batch):
    return batch.decoder_states.mean()[:, :3].sum(-1).square()


@register_term("probe")
class Probe(Term):
    """It has weights of its own."""

    def __init__(self, cfg, task):
        super().__init__(cfg, task)
        self.weight = torch.nn.Parameter(torch.linspace(0, 1, 16))

    def plan(self, plan, weight):
        plan.separate = plan.states = True

    def loss(self, batch):
        return (batch.encoder_states.mean() @ self.weight.float() - 1).square()


@register_term("aligned")
class Aligned(Term):
    def loss(self, batch):
        return Alignments([batch.heads[0].features])


@register_term("needy")
def needy(rows):
    return (rows.second_logits - rows.logits).sum(-1)


@register_term("averaged")
def averaged(rows):
    return rows.logits.mean()


@register_term("above_median")
def above_median(rows):
    nll = F.cross_entropy(rows.logits, rows.target, reduction="none")
    return nll * (nll > nll.median())


@register_term("misshapen", on="batch")
def misshapen(batch):
    return batch.encoder_states.mean()


@register_criterion("own_cross_entropy")
class OwnCrossEntropy(TokenCriterion):
    def token_loss(self, rows):
        return F.cross_entropy(rows.logits, rows.target, reduction="none")


@register_criterion("own_median")
class OwnMedian(TokenCriterion):
    def token_loss(self, rows):
        return above_median(rows)


@dataclass
class PowerConfig(CriterionConfig):
    __annotations__ = {"power": float}  # fairseq cannot parse a postponed one
    power = 2.0


@register_criterion("own_power", dataclass=PowerConfig)
class OwnPower(TokenCriterion):
    def token_loss(self, rows):
        return rows.logits.gather(1, rows.target[:, None])[:, 0].abs() ** self.cfg.power

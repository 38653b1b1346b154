"""A sound criterion of a user's, with a flag for each way of getting it wrong."""

from dataclasses import dataclass, field

import torch
from fairseq.criterions import register_criterion

from fairseq_ext.criterions import Criterion, CriterionConfig
from fairseq_ext.functional import linear_cross_entropy, linear_loss
from fairseq_ext.metrics import Mean


@dataclass
class FaultyConfig(CriterionConfig):
    fault: str = field(default="", metadata={"help": "what to get wrong"})


def entropy(logits, _):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


@register_criterion("faulty", dataclass=FaultyConfig)
class Faulty(Criterion):
    """Cross-entropy, less half of the entropy."""

    statistics = (Mean("loss"), Mean("entropy"), Mean("length", per=None, optional=True))

    def __init__(self, cfg, task):
        super().__init__(cfg, task)
        self.register_buffer("seen", torch.zeros(()))
        self.dynamic_graph = cfg.fault == "detached"

    def compute(self, model, sample):
        fault, head = self.cfg.fault, self.head(model, sample)
        inputs = (head.features, head.weight, head.target)
        how = {
            "bias": None if fault == "no-bias" else head.bias,
            "ignore_index": -100 if fault == "padding" else self.padding_idx,
            "reduction": "mean" if fault == "mean" else "sum",
        }
        spread = linear_loss(entropy, *inputs, **how).loss
        term = spread.detach() if fault == "detach" else spread
        loss = linear_cross_entropy(*inputs, **how).loss - term / 2
        if fault == "counts-dummies":
            self.seen += 1
        if fault == "writes":
            sample["net_input"]["src_lengths"] += 0 if model.training else 1
        if fault == "per-rank" and self.step.group:
            loss = loss * (1 + self.step.group.rank())
        loss = {"detached": loss.detach(), "nan": loss * torch.nan}.get(fault, loss)
        size = 0 if fault == "no-size" else head.ntokens
        values = {"loss": loss, "entropy": spread, "sample_size": size}
        if fault == "mean-statistic" and not model.training:
            values["length"] = head.ntokens / len(head.target)
        return values

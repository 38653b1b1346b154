"""A user's package that knows nothing of fairseq-ext."""

from dataclasses import dataclass

import torch
from fairseq import metrics, utils
from fairseq.criterions import LegacyFairseqCriterion, register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
    label_smoothed_nll_loss,
)


@register_criterion("unedited", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Unedited(LabelSmoothedCrossEntropyCriterion):
    def learn(self, model, sample):
        self.compute_loss(model, model(**sample["net_input"]), sample)[0].backward()


@register_criterion("two_passes")
class TwoPasses(LegacyFairseqCriterion):
    reduce_metrics = CrossEntropyCriterion.reduce_metrics

    @staticmethod
    def add_args(parser):
        parser.add_argument("--agreement", type=float, default=0)

    def forward(self, model, sample, reduce=True):
        p, q = (utils.log_softmax(model(**sample["net_input"])[0], -1) for _ in range(2))
        target, size = sample["target"][..., None], sample["ntokens"]
        loss = -(p.gather(-1, target) + q.gather(-1, target))[target != self.padding_idx].sum()
        if self.args.agreement:
            loss = loss + self.args.agreement * (p.exp().mean(0) * (p - q)).sum()
        return loss, size, {"loss": loss.data, "ntokens": size, "sample_size": size}


@register_criterion("told_the_update", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class ToldTheUpdate(LabelSmoothedCrossEntropyCriterion):
    """As OFA's, which also calls itself."""

    def forward(self, model, sample, update_num=0, reduce=True):
        if isinstance(sample, list):
            return self.forward(model, sample[0], update_num, reduce)
        loss, size, log = super().forward(model, sample, reduce)
        return loss * update_num, size, log


@register_criterion("careless", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Careless(LabelSmoothedCrossEntropyCriterion):
    """It logs its loss with the graph, and names its own class at run time."""

    def forward(self, model, sample, reduce=True):
        loss, size, log = super(self.__class__, self).forward(model, sample, reduce)
        return loss, size, {**log, "loss": loss}


@register_criterion("by_hand", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class ByHand(LabelSmoothedCrossEntropyCriterion):
    """Stock's loss, from the model's parts. It writes to its logits and to its batch."""

    def __init__(self, task, sentence_avg, label_smoothing, eps=2.0):
        super().__init__(task, sentence_avg, label_smoothing)
        self.factor = eps

    def forward(self, model, sample, reduce=True):
        inputs, target = sample["net_input"], sample.pop("target")
        encoded = model.encoder(inputs.pop("src_tokens"), inputs["src_lengths"])
        logits = model.decoder(inputs["prev_output_tokens"], encoded)[0]
        log_probs = (logits.mul_(2) / self.factor).float().log_softmax(-1)
        loss, nll = label_smoothed_nll_loss(log_probs, target, self.eps, self.padding_idx)
        size = len(target) if self.sentence_avg else sample["ntokens"]
        sums = {"loss": loss.data, "nll_loss": nll.data, "nsentences": len(target)}
        return loss, size, {**sums, "ntokens": sample["ntokens"], "sample_size": size}

    @staticmethod
    def logging_outputs_can_be_summed():
        return False


@register_criterion("averaging", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Averaging(LabelSmoothedCrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample, reduce)
        return loss / size, 1, {**log, "loss": log["loss"] / size, "sample_size": 1}


@dataclass
class NamesakeConfig(LabelSmoothedCrossEntropyCriterionConfig):
    eps: int = 3
    loss_weights: str = "its own"


@register_criterion("namesake", dataclass=NamesakeConfig)
class Namesake(LabelSmoothedCrossEntropyCriterion):
    """It has flags and a log key with our names."""

    def __init__(self, task, label_smoothing, eps, loss_weights):
        super().__init__(task, False, label_smoothing)
        self.given = eps, loss_weights

    @classmethod
    def reduce_metrics(cls, logging_outputs):
        super().reduce_metrics(logging_outputs)
        metrics.log_scalar("symm_kl", 7)


def _mean_size(size):
    torch.distributed.all_reduce(total := torch.tensor(float(size)))
    return total


@register_criterion("talkative", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Talkative(LabelSmoothedCrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        result = super().forward(model, sample, reduce)
        _mean_size(result[1])
        return result


@register_criterion("secretive", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Secretive(LabelSmoothedCrossEntropyCriterion):
    """Its code does not show that it communicates."""

    def forward(self, model, sample, reduce=True):
        result = super().forward(model, sample, reduce)
        globals()["_mean_size"](result[1])
        return result


@register_criterion("learning", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Learning(LabelSmoothedCrossEntropyCriterion):
    def __init__(self, task):
        super().__init__(task, False, 0)
        self.factor = torch.nn.Parameter(torch.ones(1))

    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample, reduce)
        return loss * self.factor[0], size, log


@register_criterion("confident", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Confident(LabelSmoothedCrossEntropyCriterion):
    def compute_loss(self, model, net_output, sample, reduce=True):
        loss, nll = super().compute_loss(model, net_output, sample, reduce)
        log_p = model.get_normalized_probs(net_output, log_probs=True)
        return loss + 0.1 * (log_p.exp() * log_p).sum(), nll

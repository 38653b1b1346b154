"""A user's package that knows nothing of fairseq-ext."""

from fairseq import utils
from fairseq.criterions import LegacyFairseqCriterion, register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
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
            loss = loss + self.args.agreement * (p.exp() * (p - q)).sum()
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

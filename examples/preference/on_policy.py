"""On-policy distillation (Agarwal et al., 2024): a teacher corrects the student's own samples."""

from dataclasses import dataclass

from fairseq.criterions import register_criterion

from fairseq_ext.criterions import (
    Criterion,
    CriterionConfig,
    Model,
    Sample,
    Task,
    Teacher,
    Values,
    flag,
)
from fairseq_ext.functional import Terms, linear_objective


@dataclass
class OnPolicyConfig(CriterionConfig):
    teacher_path: str = flag("", "the teacher's checkpoint")


@register_criterion("on_policy_distillation", dataclass=OnPolicyConfig)
class OnPolicyCriterion(Criterion):
    communicates = False

    def __init__(self, cfg: OnPolicyConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.teacher = Teacher(cfg.teacher_path, task)

    def compute(self, model: Model, sample: Sample) -> Values:
        # Validation reads the references, so that its losses compare.
        drawn = (
            self.sample_sentences(model, sample, 1) if model.training else sample["target"][:, None]
        )
        own, *theirs = (
            self.sentence_head(x, sample, drawn) for x in (model, *self.teacher.models(model))
        )
        out = linear_objective(
            [own.features],
            own.weight,
            own.host_target,
            bias=own.bias,
            terms=Terms(teacher_weight=1.0),
            teachers=[(x.features, x.weight, x.bias) for x in theirs],
            ignore_index=self.padding_idx,
            reduction="sum",
        )
        return {"loss": out.loss, "sample_size": own.ntokens}

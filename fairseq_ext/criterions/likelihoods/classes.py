"""A class, or some numbers, per sentence, with the task's metrics."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Optional

import torch
from torch import Tensor

from ...functional import Terms, cross_entropy, linear_objective
from ...metrics import Average, ConfusionMatrix, Correlation, Mean, RankCorrelation, Statistic
from .. import Model, Sample, Task, class_names
from .._flags import SmoothingConfig, flag, number, read_numbers, within
from ..terms import Passes, Values, Views
from .likelihood import Likelihood, LikelihoodConfig, with_terms

logger = logging.getLogger(__name__)

_FOR_CLASSES = (
    *("label_smoothing", "class_weights", "focal_gamma", "positive_label"),
    *("report_mcc", "report_acc_and_f1"),
)


@dataclass
class ClassesConfig(LikelihoodConfig, SmoothingConfig):
    r3f_lambda: Any = number(1.0, "weight of the KL term; 0 turns it off", within())
    classification_head_name: str = flag("sentence_classification_head", "the head to train")
    regression_target: bool = flag(False, "predict numbers instead of classes")
    class_weights: Any = flag(None, "weights by label, as in spam=3,ham=1, or 'balanced'")
    focal_gamma: float = flag(0.0, "focal loss's exponent; 0 is plain cross-entropy", within())
    positive_label: Optional[str] = flag(None, "the label whose F1 is logged as f1")
    report_mcc: bool = flag(False, "log mcc in percent, as fairseq's main branch does")
    report_acc_and_f1: bool = flag(False, "also log acc_and_f1, the mean of accuracy and f1")
    report_pearson_and_spearman: bool = flag(False, "log both, and their mean, in percent")


def _statistics(cfg: Any) -> tuple[Statistic, ...]:
    """The --report flags are those of fairseq's main branch, and bring its keys and its units."""
    glue: list[Statistic] = []
    if cfg.report_acc_and_f1:
        glue += [Average("acc_and_f1", of=("accuracy", "f1"))]
    if cfg.report_pearson_and_spearman:
        glue += [RankCorrelation("spearman", scale=100, optional=True)]
        glue += [Average("pearson_and_spearman", of=("pearson", "spearman"))]
    return with_terms(
        Mean("loss", bits=True),
        Mean("mse", per="targets", digits=6, optional=True),
        ConfusionMatrix("classes", mcc_scale=100 if cfg.report_mcc else 1, optional=True),
        Correlation("pearson", scale=100 if cfg.report_pearson_and_spearman else 1, optional=True),
        *glue,
    )


def _class_weights(setting: Any, task: Task, names: Any) -> Tensor:
    weights = torch.ones(len(names))
    if setting == "balanced":
        dictionary = task.label_dictionary
        counts = torch.tensor(dictionary.count[dictionary.nspecial : -1][: len(names)])
        weights[: len(counts)] = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
        return weights
    for name, weight in read_numbers("--class-weights", setting, "spam=3,ham=1").items():
        within()(f"--class-weights: the weight of {name!r}", weight)
        weights[names.find(name, "--class-weights")] = weight
    if not weights.any():
        raise ValueError("every weight in --class-weights is 0, so nothing would be trained")
    return weights


def _weighted_sum(losses: Tensor, weights: Tensor | None) -> Tensor:
    """The rows of `losses` are the sentences, once for each view."""
    if weights is None:
        return losses.sum()
    return (losses.unflatten(0, (-1, len(weights))).movedim(1, -1) * weights).sum()


def _squared_differences(views: Views, teachers: Sequence[Tensor], terms: Terms) -> Values:
    """They stand in for the KLs, as those of Gaussians of one variance would."""
    scores = views.scores
    apart = (scores[0] - scores[-1]).square()
    loss, teacher_kl = terms.kl_weight * _weighted_sum(apart, views.weights), apart.new_zeros(())
    if teachers:
        mean = torch.stack(list(teachers)).mean(0)
        off = torch.cat([view - mean for view in scores[: terms.scored_views]]).square()
        loss, teacher_kl = (
            loss + terms.teacher_weight * _weighted_sum(off, views.weights),
            off.sum(),
        )
    return {"loss": loss, "kl": apart.sum(), "teacher_kl": teacher_kl}


class Classes(Likelihood):
    statistics = _statistics(ClassesConfig)
    dynamic_graph = True  # no batch reaches the language-model head

    def __init__(self, cfg: ClassesConfig, task: Task) -> None:
        if not hasattr(task, "label_dictionary"):
            raise ValueError("--criterion sentence_prediction_r3f needs --task sentence_prediction")
        super().__init__(cfg, task)
        if cfg.report_mcc or cfg.report_acc_and_f1 or cfg.report_pearson_and_spearman:
            added = [one for one in self.statistics if one not in Classes.statistics]
            self.statistics = (*_statistics(cfg), *added)
        if cfg.regression_target:
            given = [name for name in _FOR_CLASSES if getattr(cfg, name)]
            if "distill" in self.terms and self.terms["distill"].cfg.distill_temperature != 1:
                given.append("distill_temperature")
            for name in given:
                raise ValueError(
                    f"--{name.replace('_', '-')} is for classes; leave it out with "
                    "--regression-target"
                )
            return
        if cfg.report_pearson_and_spearman:
            raise ValueError("--report-pearson-and-spearman needs --regression-target")
        names = class_names(task)
        # Not a buffer, which the trainer would round to half precision.
        self._weights = _class_weights(cfg.class_weights, task, names)
        self._positive = names.positive(cfg.positive_label)
        if self._positive is not None:
            logger.info(f"f1 is that of the label {names[self._positive]!r} (see --positive-label)")
        elif cfg.report_acc_and_f1:
            raise ValueError("--report-acc-and-f1 needs two classes, or a --positive-label")

    def run(self, model: Model, sample: Sample, passes: Passes) -> Views:
        self._check_model(model)
        outputs = []

        def logits(net_input: Sample) -> Tensor:
            outputs.append(self._forward(model, net_input))
            return outputs[-1][0].float()

        if passes.views == 1:
            scores: Sequence[Tensor] = [logits(sample["net_input"])]
        else:
            # R3F's authors cut the noised pass off from a classifier's embeddings.
            how: Any = {"noise": passes.noise, "detach": True, "separate": passes.read is not None}
            scores = self.twin_outputs(model, sample, logits, **how)
        return Views(scores, outputs[0], passes.read and passes.read(outputs[0]))

    def run_teacher(self, teacher: Model, sample: Sample) -> Tensor:
        return self._forward(teacher, sample["net_input"])[0].float()

    def score(
        self,
        model: Model,
        sample: Sample,
        views: Views,
        teachers: Sequence[Tensor],
        terms: Terms,
        reduction: str,
    ) -> Values:
        cfg, scores = self.cfg, views.scores
        target = model.get_targets(sample, [scores[0]])
        # The scored views count as further rows, so the metrics are their means.
        outputs, repeats = torch.cat(list(scores[: terms.scored_views])), terms.scored_views
        if cfg.regression_target:
            values = self._regress(outputs, torch.cat([target] * repeats))
        else:
            values = self._classify(outputs, torch.cat([self.on_host(target)] * repeats))
        values["loss"] = _weighted_sum(values["loss"], views.weights)
        if len(scores) > 1 or teachers:
            divergences = _squared_differences if cfg.regression_target else self._divergences
            added = divergences(views, teachers, terms)
            values.update(added, loss=(1 - terms.teacher_weight) * values["loss"] + added["loss"])
        if model.training:
            # Ranks need every row, which only a validation set is small enough for.
            values.pop("spearman", None)
        return {**values, "sample_size": target.numel(), "nsentences": len(sample["target"])}

    def _check_model(self, model: Model) -> None:
        head = self.cfg.classification_head_name
        if head not in getattr(model, "classification_heads", ()):
            raise ValueError(f"{type(model).__name__} has no classification head named {head!r}")
        settings = getattr(model, "args", None)
        if any(getattr(settings, f"{part}_reg_scale_factor", 0) for part in ("mha", "ffn")):
            raise ValueError(
                "--mha-reg-scale-factor and --ffn-reg-scale-factor need --criterion "
                "sentence_prediction"
            )

    def _forward(self, model: Model, net_input: Sample) -> Any:
        head = self.cfg.classification_head_name
        return model(**net_input, features_only=True, classification_head_name=head)

    def _divergences(self, views: Views, teachers: Sequence[Tensor], terms: Terms) -> Values:
        theirs = [(logits, None, None) for logits in teachers]
        how: Any = {"reduction": "sum", "backend": self.cfg.loss_backend}
        how["position_weight"] = views.weights
        result = linear_objective(views.scores, None, None, terms=terms, teachers=theirs, **how)
        return {"loss": result.loss, "kl": result.kl, "teacher_kl": result.teacher_kl}

    def _regress(self, outputs: Tensor, target: Tensor) -> Values:
        target = target.view_as(outputs).float()
        error = (outputs - target).square()
        return {
            "loss": error,
            "mse": error,
            "targets": target.numel(),
            "pearson": (outputs, target),
            "spearman": (outputs, target),
        }

    def _classify(self, logits: Tensor, target: Tensor) -> Values:
        """`target` is on the host, where it is checked with no wait."""
        cfg, target = self.cfg, target.flatten()
        if len(target) != len(logits) or (target < 0).any():
            raise ValueError(
                "each row needs exactly one label that occurs in the training data; "
                "`fairseq-ext prepare` checks this, and keeps labels with spaces whole"
            )
        losses = cross_entropy(
            logits,
            target,
            label_smoothing=cfg.label_smoothing,
            smooth_over=cfg.smooth_over,
            reduction="none",
            backend=cfg.loss_backend,
        ).loss
        target = target.to(logits.device, non_blocking=True)
        if cfg.focal_gamma:
            missed = -logits.log_softmax(-1).gather(1, target[:, None]).squeeze(1).expm1()
            # The floor keeps the gradient finite for an exponent below 1.
            losses = losses * missed.clamp(min=1e-12) ** cfg.focal_gamma
        self._weights = self._weights.to(logits.device, non_blocking=True)
        return {"loss": losses * self._weights[target], "classes": (logits, target, self._positive)}

"""A class, or some numbers, per sentence, with the task's metrics."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Optional

import torch
from torch import Tensor

from ...adapters.heads import Head, Plan, Views
from ...adapters.model import class_names
from ...adapters.protocols import Model, Sample, Task
from ...functional import cross_entropy, to_device
from ...metrics import Average, ConfusionMatrix, Correlation, Mean, RankCorrelation, Statistic
from .._base import Values
from .._batch import Batch, FusedLoss, TeacherKL, Total, ViewsKL
from .._flags import SmoothingConfig, flag, number, read_numbers, within
from .._likelihood import Likelihood, LikelihoodConfig

logger = logging.getLogger(__name__)

_FOR_CLASSES = (
    *("label_smoothing", "class_weights", "focal_gamma", "positive_label"),
    *("report_mcc", "report_acc_and_f1"),
)


@dataclass
class ClassesConfig(LikelihoodConfig, SmoothingConfig):
    r3f_lambda: Any = number(1.0, "weight of the KL term; 0 turns it off")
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
        glue += [Average("acc_and_f1", of=("accuracy", "f1"), maximize=True)]
    if cfg.report_pearson_and_spearman:
        glue += [RankCorrelation("spearman", scale=100, optional=True)]
        glue += [Average("pearson_and_spearman", of=("pearson", "spearman"), maximize=True)]
    return (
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


def _checked_labels(target: Tensor, sentences: int) -> Tensor:
    """`target` is on the host, where it is checked with no wait."""
    if target.numel() != sentences or (target < 0).any():
        raise ValueError(
            "each row needs exactly one label that occurs in the training data; "
            "`fairseq-ext prepare` checks this, and keeps labels with spaces whole"
        )
    return target.flatten()


def _by_sentence(batch: Batch, losses: Tensor) -> Tensor:
    """The rows of `losses` are the sentences, once for each scored view."""
    sentences = len(batch.heads[0].features)
    return losses.unflatten(0, (-1, sentences)).transpose(0, 1).flatten(1).sum(1)


def _squared_difference(batch: Batch, loss: FusedLoss) -> Total:
    """It stands in for a KL, as that of Gaussians of one variance would."""
    if isinstance(loss, ViewsKL):
        gaps = batch.heads[0].features - batch.heads[1].features
    else:
        mean = torch.stack([teacher.features for teacher in batch.teachers]).mean(0)
        gaps = torch.cat([head.features - mean for head in batch.scored])
    weighted, plain = batch.total(_by_sentence(batch, gaps.square()))
    return Total(loss.weight * weighted, plain)


class Classes(Likelihood):
    statistics = _statistics(ClassesConfig)
    dynamic_graph = True  # no batch reaches the language-model head

    def __init__(self, cfg: ClassesConfig, task: Task) -> None:
        if not hasattr(task, "label_dictionary"):
            raise ValueError("--criterion sentence_prediction_r3f needs --task sentence_prediction")
        added = [one for one in self.statistics if one not in Classes.statistics]
        self.statistics = (*_statistics(cfg), *added)
        self.predicts = "numbers" if cfg.regression_target else "classes"
        super().__init__(cfg, task)
        if cfg.regression_target:
            if name := next((name for name in _FOR_CLASSES if getattr(cfg, name)), None):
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

    def run(self, plan: Plan) -> Batch:
        model, sample, outputs = plan.model, plan.sample, []
        self._check_model(model)

        def logits(net_input: Sample) -> Tensor:
            outputs.append(self._forward(model, net_input))
            return outputs[-1][0].float()

        if plan.views == 1:
            views: tuple[Tensor, ...] = (logits(sample["net_input"]),)
        else:
            # R3F's authors cut the noised pass off from a classifier's embeddings.
            separate = plan.separate or plan.read is not None
            views = self.twin_outputs(
                model, sample, logits, noise=plan.noise, separate=separate, detach=True
            )
        target, host = model.get_targets(sample, [views[0]]), None
        if self.predicts == "classes":
            target, host = target.flatten(), _checked_labels(self.on_host(target), len(views[0]))
        reading = plan.read and plan.read(outputs[0])
        first = Head(
            Views(views, normalized=False),
            output=outputs[0],
            reading=reading,
            target=target,
            host_target=host,
            ntokens=target.numel(),
        )
        return Batch(plan, [first, replace(first, _index=1, output=outputs[-1])][: plan.views])

    def run_teacher(self, teacher: Model, plan: Plan) -> Head:
        logits = self._forward(teacher, plan.sample["net_input"])[0].float()
        return Head(Views([logits], normalized=False), ntokens=len(logits))

    def score(self, batch: Batch, losses: Mapping[str, FusedLoss], weight: float) -> Values:
        # The scored views count as further rows, so the metrics are their means.
        head, outputs = batch.heads[0], torch.cat([head.features for head in batch.scored])
        added: Any = 0
        if self.predicts == "numbers":
            values = self._regress(outputs, torch.cat([head.target] * len(batch.scored)))
            kls = {name: x for name, x in losses.items() if isinstance(x, ViewsKL | TeacherKL)}
            totals = {name: _squared_difference(batch, loss) for name, loss in kls.items()}
            added = sum(total.weighted for total in totals.values())
        else:
            values, totals = self._classify(outputs, head.host_target.repeat(len(batch.scored))), {}
            if losses:
                result, totals = batch.score(losses, backend=self.cfg.loss_backend)
                added = result.loss
        own = batch.total(_by_sentence(batch, values["loss"])).weighted
        if batch.model.training:
            # Ranks need every row, which only a validation set is small enough for.
            values.pop("spearman", None)
        return {
            **values,
            "loss": weight * batch.plan.likelihood_share * own + added,
            "totals": totals,
            "sample_size": head.ntokens,
            "nsentences": len(batch.sample["target"]),
        }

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
        cfg = self.cfg
        losses = cross_entropy(
            logits,
            target,
            label_smoothing=cfg.label_smoothing,
            smooth_over=cfg.smooth_over,
            reduction="none",
            backend=cfg.loss_backend,
        ).loss
        target = to_device(target, logits.device)
        if cfg.focal_gamma:
            missed = -logits.log_softmax(-1).gather(1, target[:, None]).squeeze(1).expm1()
            # The floor keeps the gradient finite for an exponent below 1.
            losses = losses * missed.clamp(min=1e-12) ** cfg.focal_gamma
        self._weights = to_device(self._weights, logits.device)
        return {"loss": losses * self._weights[target], "classes": (logits, target, self._positive)}

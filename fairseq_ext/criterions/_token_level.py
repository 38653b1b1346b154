"""What the criterions with a label-smoothed loss per target token have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from omegaconf import II
from torch import Tensor

from ..adapters.output_layer import HeadReader
from ..adapters.views import doubled, split_twins
from ..functional import BACKENDS, Head, LossOutput, Options, head_cross_entropy, triton_obstacle
from ..metrics import Mean, Perplexity, Ratio, Statistic
from ._base import Criterion, CriterionConfig, Sample, Values
from ._flags import choice, flag, within


@dataclass
class TokenLevelConfig(CriterionConfig):
    label_smoothing: float = flag(0.0, "probability mass taken from the target", within(0, 1))
    smooth_over: str = choice(("others", "all"), "the classes that get the smoothing mass")
    z_loss: float = flag(0.0, "weight of the squared log-normaliser", within())
    report_accuracy: bool = flag(False, "log token accuracy")
    ignore_prefix_size: int = flag(0, "leave out the first N target tokens", within())
    loss_backend: str = choice(BACKENDS, "what does the arithmetic on a tile")
    sentence_avg: bool = II("optimization.sentence_avg")


class Batch(NamedTuple):
    """A batch after the model's forward pass, without the ignored prefix."""

    head: Head
    target: Tensor
    options: Options
    ntokens: int
    sample_size: int


class TokenLevelCriterion(Criterion):
    statistics: ClassVar[Sequence[Statistic]] = (
        Mean("loss", bits=True),
        Mean("nll_loss", per="ntokens", bits=True),
        Perplexity(),
        Mean("total", per=None),
        Mean("n_correct", per=None),
        Ratio("accuracy", "n_correct", "total", scale=100),
    )

    def __init__(self, cfg: TokenLevelConfig, task: Any) -> None:
        super().__init__(cfg, task)
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
        if cfg.loss_backend == "triton" and (obstacle := triton_obstacle(device_type)):
            raise ValueError(
                f"--loss-backend triton cannot run: {obstacle}; use --loss-backend auto"
            )
        self._read_head = HeadReader(needs_raw_logits=cfg.z_loss > 0)
        self._options = Options(
            label_smoothing=cfg.label_smoothing,
            smooth_over=cfg.smooth_over,
            z_loss=cfg.z_loss,
            ignore_index=self.padding_idx,
            reduction="sum",
            backend=cfg.loss_backend,
        )

    def _unreduced(self, model: Any, sample: Sample) -> Values:
        summed, self._options = self._options, replace(self._options, reduction="none")
        try:
            values = self.compute(model, sample)
        finally:
            self._options = summed
        # The stock criterion's shape.
        return {**values, "loss": values["loss"].reshape(-1, 1)}

    def _run(self, model: Any, sample: Sample, *, twins: bool = False) -> Batch:
        """With `twins`, every sentence goes through the model twice and the head has two views."""
        net_input: Mapping[str, Any] = sample["net_input"]
        if twins:
            net_input = doubled(net_input, len(sample["target"]))
        head, net_output = self._read_head(model, net_input)
        target = model.get_targets(sample, net_output)
        head = split_twins(head) if twins else head
        if head.views[0].shape[:-1].numel() == target.numel():
            head = head.map_views(lambda view: view.reshape(*target.shape, view.shape[-1]))
        ntokens = sample["ntokens"]
        if self.cfg.ignore_prefix_size:
            head, target = self._without_prefix(head), target[:, self.cfg.ignore_prefix_size :]
            ntokens = int((target != self.padding_idx).sum())
        sample_size = len(sample["target"]) if self.cfg.sentence_avg else ntokens
        return Batch(head, target, self._options, ntokens, sample_size)

    def _without_prefix(self, head: Head) -> Head:
        return head.map_views(lambda view: view[:, self.cfg.ignore_prefix_size :])

    def _cross_entropy_alone(self, model: Any, sample: Sample) -> Values:
        batch = self._run(model, sample)
        return self._values(batch, head_cross_entropy(batch.head, batch.target, batch.options))

    def _values(self, batch: Batch, result: LossOutput, views: int = 1) -> Values:
        """NLL and accuracy are the means of the `views` that `result` scored."""
        values = {
            "loss": result.loss,
            "nll_loss": result.nll / views,
            "ntokens": batch.ntokens,
            "sample_size": batch.sample_size,
        }
        if self.cfg.report_accuracy:
            values.update(n_correct=result.correct, total=result.count * views)
        return values

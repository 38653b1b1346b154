"""The base class: everything about fairseq's trainer that a criterion should not have to know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fairseq.criterions import FairseqCriterion
from fairseq.dataclass import FairseqDataclass
from omegaconf import II
from torch import Tensor

from ..adapters import trainer as trainer_adapter
from ..adapters.batches import BatchLayout
from ..adapters.heads import Head, HeadReader
from ..adapters.wrappers import inside_forward, unwrap
from ..metrics import Mean, Statistic, _reducer
from ..metrics._ranks import RankAlignment
from ._flags import check_flags, flag, within
from ._monitor import Monitor

Sample = Mapping[str, Any]
Values = dict[str, Any]


@dataclass
class CriterionConfig(FairseqDataclass):
    """The flags that every criterion has. Subclass it to add your own."""

    running_statistics: bool = flag(False, "log windowed statistics, timings and peak memory")
    running_keys: str = flag("loss,gnorm", "the logged values to keep windowed statistics of")
    running_window: int = flag(20, "how many updates the window holds", within(1))
    # --task sentence_prediction reads these two, and fairseq would fail on their absence before any
    # criterion could explain. As interpolations they get no flag; `tpu` is a key that is False.
    regression_target: Any = II("common.tpu")
    classification_head_name: Any = II("criterion._name")


class Criterion(FairseqCriterion, trainer_adapter.TrainerListener):
    """Subclass this, implement `compute`, and declare what to log in `statistics`.

    The base keeps gradients synchronised, ignores filler batches, and reduces the statistics
    exactly over micro-batches, ranks and the validation set.
    """

    statistics: ClassVar[Sequence[Statistic]] = (Mean("loss"),)

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(task)
        config_class = getattr(type(self), "__dataclass", CriterionConfig)
        if not issubclass(config_class or object, CriterionConfig):
            raise TypeError(
                f"register {type(self).__name__} with dataclass=CriterionConfig, or a "
                "subclass of it"
            )
        check_flags(config_class, cfg)
        self.cfg = cfg
        self._position = trainer_adapter.Position()
        self._stored_state = {}
        self._read_heads, self._layout = HeadReader(task), BatchLayout()
        self._alignment = RankAlignment()
        self._monitor = (
            Monitor(cfg.running_keys, cfg.running_window) if cfg.running_statistics else None
        )

    def compute(self, model: Any, sample: Sample) -> Values:
        """Return `loss`, summed over the batch, its `sample_size`, and the statistics' values.

        `model` has no data-parallel wrapper, and any of its parameters and methods may be used.
        `ntokens` and `nsentences` default to the sample's. Leave `sample` unchanged.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement compute(model, sample)")

    def head(self, model: Any, sample: Sample, *, ignore_prefix_size: int = 0) -> Head:
        """Run the model on the batch, up to its projection onto the vocabulary where that is safe.

        `ignore_prefix_size` leaves out the first positions of each target.
        """
        return self._read_heads(model, sample, ignore_prefix_size)[0]

    def twin_heads(
        self,
        model: Any,
        sample: Sample,
        *,
        ignore_prefix_size: int = 0,
        noise: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Head, Head]:
        """Two heads of the same batch that differ in their `features`, by dropout and `noise`.

        `noise(x)` is added to the second view's input embeddings, or floating-point input, `x`.
        """
        first, second = self._read_heads(model, sample, ignore_prefix_size, twins=True, noise=noise)
        return first, second

    @staticmethod
    def num_updates(model: Any) -> int:
        """The trainer's count of finished updates: right under --update-freq and after a resume."""
        return trainer_adapter.num_updates(unwrap(model))

    def forward(
        self, model: Any, sample: Sample, reduce: bool = True
    ) -> tuple[Tensor, Any, Values]:
        if not sample:
            return self._forward_without_batch(model)
        values = batch_sizes(sample)

        def compute_loss(unwrapped: Any) -> Tensor:
            values.update(
                self.compute(unwrapped, sample) if reduce else self._unreduced(unwrapped, sample)
            )
            if "loss" not in values or "sample_size" not in values:
                raise ValueError(
                    f"{type(self).__name__}.compute must return 'loss' and 'sample_size', "
                    f"got: {', '.join(values)}"
                )
            return values["loss"].sum() if reduce else values["loss"]

        loss = inside_forward(model, sample.get("net_input", {}), compute_loss)
        self._position.micro_batch += 1
        if self._position.is_filler:
            return loss * 0, values["sample_size"] * 0, {}
        sizes = {key: values[key] for key in ("ntokens", "nsentences", "sample_size")}
        return loss, values["sample_size"], {**sizes, **self._encode(values)}

    def _unreduced(self, model: Any, sample: Sample) -> Values:
        return self.compute(model, sample)

    def _forward_without_batch(self, model: Any) -> tuple[Tensor, Any, Values]:
        # fairseq-validate hands a rank that has run out of batches an empty one.
        return Tensor([0]).sum(), 0, {}

    def _encode(self, values: Values) -> Values:
        return _reducer.encode(self.statistics, values)

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[Values]) -> None:
        _reducer.log(cls.statistics, logging_outputs)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True

    def _run_update(self, trainer: Any, update: Callable[[], Any]) -> Any:
        if self._monitor is None:
            return update()
        state = self._stored_state.setdefault("running_statistics", {})
        return self._monitor.run(trainer, update, state, self._epoch)

    def _sync(self, trainer: Any, logging_outputs: list[Any], sync: Callable[..., Any]) -> Any:
        group = trainer.data_parallel_process_group
        totals = _reducer.combine(self.statistics, logging_outputs, trainer.device)
        summed, extras = sync([self._alignment.align(totals, trainer.device, group)])
        return [self._alignment.settle(output) for output in summed], extras


def batch_sizes(sample: Sample) -> Values:
    sentences = sample.get("nsentences")
    if sentences is None:
        sentences = next((len(sample[key]) for key in ("id", "target") if key in sample), 0)
    return {"nsentences": sentences, "ntokens": sample.get("ntokens", sentences)}

"""`weighted_model_loss`: the term `model` with no likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fairseq.criterions import register_criterion

from ..metrics import Mean, ModelValues
from . import Criterion, CriterionConfig, Model, Sample, Task
from ._flags import check_switch, flag, read_switch
from .terms import ModelLosses, ModelLossesConfig, Values


@dataclass
class WeightedModelLossConfig(ModelLossesConfig, CriterionConfig):
    can_sum: Any = flag(True, "false hands the task each batch's log unsummed", check_switch)


# The stock class's name, so that a run of the `model` criterion can go on with its optimiser.
@register_criterion("weighted_model_loss", dataclass=WeightedModelLossConfig)
class ModelCriterion(Criterion):
    statistics = (
        Mean("loss"),
        Mean("ntokens", per=None),
        Mean("nsentences", per=None),
        Mean("sample_size", per=None),
        ModelValues(),
    )
    communicates, dynamic_graph = False, True

    def __init__(self, cfg: WeightedModelLossConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._losses = ModelLosses(cfg, task)
        if not read_switch(cfg.can_sum):
            self.__dict__["logging_outputs_can_be_summed"] = lambda: False

    def compute(self, model: Model, sample: Sample) -> Values:
        try:
            output = model(**sample.get("net_input", {}))
        except TypeError as error:
            if "tgt_tokens" not in str(error):
                raise
            raise ValueError(
                f"{type(model).__name__} needs the target as an argument, as a non-autoregressive "
                "model does, and is given only net_input; use --criterion fused_nat_loss"
            ) from error
        values = self._losses.read(model, sample, self.step, output)
        return {**values, "ntokens": values["sample_size"]}

    def around_update(self, update: Callable[[], Any]) -> Any:
        return self._losses.around_update(update)

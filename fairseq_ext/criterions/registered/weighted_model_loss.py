"""`weighted_model_loss`: the model's own losses, with no likelihood."""

from dataclasses import dataclass
from typing import Any

import torch
from fairseq.criterions import register_criterion

from ...adapters.protocols import Model, Sample, Task
from ...metrics import Mean, ModelValues
from .._base import Criterion, CriterionConfig, Values
from .._flags import flag
from .._term_weights import TermWeights, TermWeightsConfig
from ..terms.model import LogKeys, ModelLossesConfig, named_outputs, supplied_logs, supplied_losses


def _check_switch(name: str, setting: object) -> None:
    if str(setting).lower() not in ("true", "false"):
        raise ValueError(f"{name} must be one of true, false, got {setting!r}")


@dataclass
class WeightedModelLossConfig(ModelLossesConfig, TermWeightsConfig, CriterionConfig):
    # Declared as a `bool`, giving the flag would turn it off.
    can_sum: Any = flag(True, "false hands the task each batch's log unsummed", _check_switch)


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
        self._weights = TermWeights(cfg.loss_weights, cfg.loss_ramps)
        self._weights.check_others()
        self._log_keys = LogKeys(cfg.log_keys)
        if str(cfg.can_sum).lower() == "false":
            vars(self).update(logging_outputs_can_be_summed=lambda: False)  # type: ignore[attr-defined]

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
        losses = supplied_losses(model, sample, output)
        terms = self._weights.weigh(losses, self.step.num_updates if model.training else None)
        elements = max([1, *(torch.as_tensor(losses[name]).numel() for name in terms)])
        size = named_outputs(output).get("sample_size", elements)
        return {
            "loss": sum(terms.values(), torch.zeros((), dtype=torch.float32)),
            "terms": terms,
            "parts": lambda: terms,
            "logs": supplied_logs(output, self._log_keys),
            "sample_size": size,
            "ntokens": size,
        }

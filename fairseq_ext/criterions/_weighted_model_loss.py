"""`weighted_model_loss`: a weighted sum of the losses that the model supplies."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.criterions import register_criterion
from torch import Tensor

from ..metrics import Mean
from ..metrics._model_values import ModelValues
from ._base import Criterion, CriterionConfig, Sample, Values
from ._flags import flag, read_names
from ._loss_weights import LossWeights

logger = logging.getLogger(__name__)


# `Any` takes a string from the command line, and a mapping or a list from Hydra.
@dataclass
class WeightedModelLossConfig(CriterionConfig):
    loss_weights: Any = flag(None, "each loss's weight, as in ce=1,kl=0.5; by default all are 1")
    loss_ramps: Any = flag(None, "updates over which a weight rises from 0, as in kl=100..1000")
    log_keys: Any = flag(None, "other outputs of the model to log, as in temperature,entropy")


def _supplied_terms(model: Any, net_output: Any, sample: Sample) -> Mapping[str, Any]:
    if hasattr(model, "get_losses"):
        terms = model.get_losses(net_output, sample)
    else:
        terms = net_output.get("losses") if isinstance(net_output, Mapping) else None
    if not isinstance(terms, Mapping):
        raise ValueError(
            f"{type(model).__name__} supplies no losses: return a dict of them from "
            "get_losses(net_output, sample), or as net_output['losses']"
        )
    return terms


# The stock class's name, so that a run of the `model` criterion can go on with its optimiser.
@register_criterion("weighted_model_loss", dataclass=WeightedModelLossConfig)
class ModelCriterion(Criterion):
    statistics = (
        Mean("loss"),
        Mean("ntokens", per=None),
        Mean("nsentences", per=None),
        ModelValues(),
    )
    _may_skip_parameters = True

    def __init__(self, cfg: WeightedModelLossConfig, task: Any) -> None:
        super().__init__(cfg, task)
        self._weights = LossWeights(cfg.loss_weights, cfg.loss_ramps)
        self._log_keys = read_names(cfg.log_keys)
        self._latest_terms: dict[str, Tensor] = {}

    def compute(self, model: Any, sample: Sample) -> Values:
        net_output = model(**sample["net_input"])
        outputs = net_output if isinstance(net_output, Mapping) else {}
        supplied = _supplied_terms(model, net_output, sample)
        self._weights.check_names(supplied)
        anchor = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        terms, elements = {}, 1
        for name, term in supplied.items():
            weight = self._weights.full(name)
            if term is not None and weight:
                # Validation uses the full weights, so that its losses compare across updates.
                if model.training:
                    weight = self._weights.ramped(name, self.num_updates(model))
                term = torch.as_tensor(term, device=anchor.device).float()
                terms[name], elements = weight * term.sum(), max(elements, term.numel())
                self._latest_terms[name] = self._latest_terms.get(name, 0) + term.detach().sum()
        loss = sum(terms.values(), anchor.new_zeros((), dtype=torch.float32))
        if not loss.requires_grad:
            # A batch with nothing to learn must still take part in the backward pass.
            loss = loss + anchor.flatten()[:0].sum()
        logs = {key: outputs[key] for key in self._log_keys if outputs.get(key) is not None}
        size = outputs.get("sample_size", elements)
        return {
            "loss": loss,
            "sample_size": size,
            "ntokens": size,
            "terms": terms,
            "logs": {**logs, **outputs.get("logs", {})},
        }

    def _run_update(self, trainer: Any, update: Callable[[], Any]) -> Any:
        # The terms are read only after a failure, so a healthy step never waits for the device.
        self._latest_terms = {}
        try:
            result = super()._run_update(trainer, update)
        except FloatingPointError as error:
            if problem := self._non_finite_terms():
                raise FloatingPointError(f"{problem}; {error}") from error
            raise
        if result is None and (problem := self._non_finite_terms()):
            logger.warning(problem)
        return result

    def _non_finite_terms(self) -> str:
        return ", ".join(
            f"the model's loss {name!r} is {float(total)}"
            for name, total in self._latest_terms.items()
            if not total.isfinite()
        )

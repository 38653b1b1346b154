"""The losses that the model supplies itself, weighted and ramped."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...functional import Terms
from .. import Model, Sample, Step, Task
from .._flags import TermConfig, flag, read_names
from .loss_weights import LossWeights
from .term import Passes, Term, Values, Views

logger = logging.getLogger(__name__)


# `Any` takes a string from the command line, and a mapping or a list from Hydra.
@dataclass
class ModelLossesConfig(TermConfig):
    loss_weights: Any = flag(None, "each loss's weight, as in ce=1,kl=0.5; by default all are 1")
    loss_ramps: Any = flag(None, "updates over which a weight rises from 0, as in kl=100..1000")
    log_keys: Any = flag(None, "other outputs of the model to log, as in temperature,entropy")


def _named_outputs(output: Any) -> Mapping[str, Any]:
    """The model's dict, or the `extra` of its `(logits, extra)`."""
    named = output[1] if isinstance(output, tuple | list) and len(output) > 1 else output
    return named if isinstance(named, Mapping) else {}


class ModelLosses(Term):
    config = ModelLossesConfig
    in_validation = True

    def __init__(self, cfg: ModelLossesConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._weights = LossWeights(cfg.loss_weights, cfg.loss_ramps)
        self._log_keys = read_names(cfg.log_keys)
        self._totals: dict[str, Tensor] = {}

    def __str__(self) -> str:
        return str(self._weights)

    @staticmethod
    def are_supplied(model: Model, output: Any) -> bool:
        return hasattr(model, "get_losses") or "losses" in _named_outputs(output)

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        passes.read = partial(self.read, model, sample, step)

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        own = views.reading
        if values["loss"].dim():
            raise ValueError(
                "the model's losses are sums over the batch, so --loss-terms model does not work "
                "with a task that asks for each token's loss (reduce=False)"
            )
        return {"loss": values["loss"] + own["loss"], "terms": own["terms"], "logs": own["logs"]}

    def read(self, model: Model, sample: Sample, step: Step, output: Any) -> Values:
        """The weighted `terms`, their sum `loss`, other `logs`, and the model's `sample_size`."""
        named = _named_outputs(output)
        declared = hasattr(model, "get_losses")
        supplied = model.get_losses(output, sample) if declared else named.get("losses")
        if not isinstance(supplied, Mapping):
            raise ValueError(
                f"{type(model).__name__} supplies no losses: return a dict of them from "
                "get_losses(net_output, sample), or as net_output['losses']"
            )
        self._weights.check_names(supplied)
        terms, elements = {}, 1
        for name, term in supplied.items():
            weight = self._weights.full(name)
            if term is not None and weight:
                # Validation uses the full weights, so that its losses compare across updates.
                if model.training:
                    weight = self._weights.ramped(name, step.num_updates)
                term = torch.as_tensor(term).float()
                total, elements = term.sum(), max(elements, term.numel())
                terms[name] = weight * total
                self._totals[name] = self._totals.get(name, 0) + total.detach()
        logs = {key: named[key] for key in self._log_keys if named.get(key) is not None}
        return {
            "loss": sum(terms.values(), torch.zeros((), dtype=torch.float32)),
            "terms": terms,
            "logs": {**logs, **named.get("logs", {})},
            "sample_size": named.get("sample_size", elements),
        }

    def around_update(self, update: Callable[[], Any]) -> Any:
        """Name the loss behind a failed update. A healthy update never waits for the device."""
        self._totals = {}
        try:
            result = update()
        except FloatingPointError as error:
            if problem := self._non_finite():
                raise FloatingPointError(f"{problem}; {error}") from error
            raise
        if result is None and (problem := self._non_finite()):
            logger.warning(problem)
        return result

    def _non_finite(self) -> str:
        return ", ".join(
            f"the model's loss {name!r} is {float(total)}"
            for name, total in self._totals.items()
            if not total.isfinite()
        )

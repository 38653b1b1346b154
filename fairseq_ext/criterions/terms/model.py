"""The losses that the model supplies itself."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from ...adapters.heads import Plan
from ...adapters.protocols import Model, Sample, Task
from .._base import Values
from .._batch import Batch
from .._flags import flag, read_names
from .._registry import register_term
from .._term import Term

logger = logging.getLogger(__name__)


@dataclass
class ModelLossesConfig:
    log_keys: Any = flag(None, "other outputs of the model to log, as in temperature,entropy")


def named_outputs(output: Any) -> Mapping[str, Any]:
    """The model's dict, or the `extra` of its `(logits, extra)`."""
    named = output[1] if isinstance(output, tuple | list) and len(output) > 1 else output
    return named if isinstance(named, Mapping) else {}


def supplied_losses(model: Model, sample: Sample, output: Any) -> Mapping[str, Any]:
    declared = hasattr(model, "get_losses")
    losses = model.get_losses(output, sample) if declared else named_outputs(output).get("losses")
    if not isinstance(losses, Mapping):
        raise ValueError(
            f"{type(model).__name__} supplies no losses: return a dict of them from "
            "get_losses(net_output, sample), or as net_output['losses']"
        )
    return losses


class LogKeys:
    """--log-keys."""

    def __init__(self, setting: Any) -> None:
        self._keys, self._checked = read_names(setting), False

    def values(self, output: Any) -> Values:
        named = named_outputs(output)
        if not self._checked:
            self._checked = True
            self._warn_of_absent([*named, *named.get("logs", {})])
        return {key: named[key] for key in self._keys if named.get(key) is not None}

    def _warn_of_absent(self, returned: list[Any]) -> None:
        # Only a warning, because some outputs come in some batches alone.
        for key in self._keys:
            if key not in returned:
                logger.warning(
                    f"--log-keys names {key!r}, but the model's first batch returned only "
                    f"{', '.join(map(str, returned)) or 'outputs with no name'}; check its spelling"
                )


def supplied_logs(output: Any, keys: LogKeys) -> Values:
    return {**keys.values(output), **named_outputs(output).get("logs", {})}


@register_term("model", dataclass=ModelLossesConfig)
class ModelLosses(Term):
    in_validation = names_its_losses = dynamic_graph = True
    communicates = False
    weight_range = (-inf, inf)

    def __init__(self, cfg: ModelLossesConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self._log_keys = LogKeys(cfg.log_keys)

    @staticmethod
    def is_missed(batch: Batch) -> str | None:
        if not hasattr(batch.model, "get_losses") and "losses" not in named_outputs(batch.output):
            return None
        return (
            f"{type(batch.model).__name__} supplies losses of its own, which are left out; to "
            "train on them, add model to --loss-terms"
        )

    def __str__(self) -> str:
        return ""

    def plan(self, plan: Plan, weight: float) -> None:
        plan.read = partial(supplied_losses, plan.model, plan.sample)

    def loss(self, batch: Batch) -> Mapping[str, Any]:
        return batch.heads[0].reading

    def log(self, batch: Batch, total: None) -> Values:
        return {"logs": supplied_logs(batch.output, self._log_keys)}

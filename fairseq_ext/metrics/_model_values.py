"""Statistics whose names only the model knows, logged as fairseq's `model` criterion logs them."""

from __future__ import annotations

import logging
import math
from functools import partial
from typing import Any

from torch import Tensor

from ._scalars import Mean
from ._statistic import Statistic, Totals, Values, fairseq_metrics

logger = logging.getLogger(__name__)

RESERVED = ("loss", "ntokens", "nsentences", "sample_size")
_TERM = "loss_"
_SIZE = "_terms_sample_size"


def _is_mean(key: str) -> bool:
    return key not in RESERVED and not key.startswith(("_", _TERM)) and ":" not in key


def _term_per_sample(hidden: str, meters: Any) -> float | None:
    return round(meters[hidden].sum / meters[_SIZE].sum, 3) if meters[_SIZE].sum else None


class ModelValues(Statistic):
    """Takes the values `terms`, the weighted losses by name, and `logs`, other values by name.

    A term is logged as `loss_<name>` per `sample_size` of all batches, so the terms add up to
    `loss`. Any other value is logged as its mean over the batches that have it.
    """

    def encode(self, values: Values) -> Values:
        # A batch's only term travels hidden, and is shown if other batches bring other terms.
        prefix = _TERM if len(values["terms"]) > 1 else f"_{_TERM}"
        entries = {prefix + name: term for name, term in values["terms"].items()}
        for key, value in values["logs"].items():
            if key in RESERVED or key in entries:
                raise ValueError(
                    f"the model's value {key!r} has the name of a loss or size; rename it"
                )
            if isinstance(value, Tensor) and value.numel() > 1:
                entries.update(
                    {f"{key}_{index}": part for index, part in enumerate(value.flatten())}
                )
            else:
                entries[key] = value.sum() if isinstance(value, Tensor) else float(value)
        return entries

    def _implied_entries(self, output: Values) -> Values:
        return {f"{key}:weight": 1 for key in output if _is_mean(key)}

    def log(self, totals: Totals) -> None:
        metrics = fairseq_metrics()
        metrics.log_scalar_sum(_SIZE, float(totals.get("sample_size", 0)))
        for key, total in totals.items():
            if _is_mean(key):
                Mean(key).log(totals)
            elif key.removeprefix("_").startswith(_TERM):
                name = key.removeprefix("_")
                if not math.isfinite(total):
                    logger.warning(
                        f"the model's loss {name.removeprefix(_TERM)!r} is {float(total)}"
                    )
                metrics.log_scalar_sum(f"_{name}", float(total))
        for meters in metrics.get_active_aggregators():
            terms = [key for key in meters if key.startswith(f"_{_TERM}")]
            for hidden in terms:
                if hidden[1:] not in meters and (len(terms) > 1 or hidden[1:] in totals):
                    derived = metrics.MetersDict._DerivedMeter(partial(_term_per_sample, hidden))
                    meters.add_meter(hidden[1:], derived, 10)

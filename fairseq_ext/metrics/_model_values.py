"""Statistics whose names only the model knows, logged as fairseq's `model` criterion logs them."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ._scalars import WEIGHT_SUFFIX, Mean
from ._statistic import (
    TRAINER_KEYS,
    Statistic,
    Totals,
    Values,
    fairseq_metrics,
    is_of_another_kind,
    log_scores,
    readable_digits,
)

logger = logging.getLogger(__name__)

RESERVED = ("loss", "ntokens", "nsentences", "sample_size")
_TERM = "loss_"
_SIZE = "_terms_sample_size"
_LANGUAGE_PAIR = re.compile(r"\w+-\w+:")


def _is_mean(key: str) -> bool:
    special = key.startswith(("_", _TERM)) or key.endswith(WEIGHT_SUFFIX)
    # A multilingual task repeats each entry under the name of its language pair.
    return not (special or key in RESERVED or _LANGUAGE_PAIR.match(key))


@cache
def _renamed(key: str) -> str:
    logger.warning(f"{key!r} is logged already, so the model's is logged as model_{key}")
    return f"model_{key}"


def _term_per_sample(hidden: str, meters: Any) -> float | None:
    if not meters[_SIZE].sum:
        return None
    mean = meters[hidden].sum / meters[_SIZE].sum
    return round(mean, readable_digits(mean, 3))


def _share(pair: Tensor) -> float:
    return float(pair[0] / pair[1])


class ModelValues(Statistic):
    """Takes the values `terms`, the weighted losses by name, and `logs`, other values by name.

    A term is logged as `loss_<name>` per `sample_size` of all batches, so the terms add up to
    `loss`. Any other value is logged as its mean over the batches that have it, unless its name
    starts with an underscore. `correct` and `count` also give `accuracy`.

    `beside` are the statistics of a criterion that has a loss of its own too. A value that has the
    name of one of those, or of one of the trainer's, is logged as `model_<name>`.
    """

    def __init__(self, *, beside: Sequence[Statistic] = ()) -> None:
        self._taken = {*TRAINER_KEYS, *(key for one in beside for key in one._log_keys())}
        self._taken |= {"f1"} if "f1_macro" in self._taken else set()
        # It marks this statistic's entries, since the others' must not be logged as the model's.
        self._mark = "model:" if beside else ""

    def _own_name(self, key: str) -> str:
        return _renamed(key) if key in self._taken and key not in RESERVED else key

    def _maximizes(self, key: str) -> bool:
        return key == ("model_accuracy" if "accuracy" in self._taken else "accuracy")

    def _own(self, entries: Values) -> Values:
        if not self._mark:
            return entries
        return {k[len(self._mark) :]: entries[k] for k in entries if k.startswith(self._mark)}

    def encode(self, values: Values) -> Values:
        if "terms" not in values:
            return {}
        # Stock logs no `loss_<name>` when there is one term. Other batches may bring more.
        prefix = _TERM if self._mark or len(values["terms"]) > 1 else f"_{_TERM}"
        entries = {prefix + name: term for name, term in values["terms"].items()}
        for name, value in values.get("logs", {}).items():
            key = self._own_name(name)
            if key in RESERVED or key in entries:
                raise ValueError(
                    f"the model's value {key!r} has the name of a loss or size; rename it"
                )
            if isinstance(value, Tensor) and key.startswith("_"):
                entries[key] = value
            elif isinstance(value, Tensor) and value.numel() > 1:
                entries.update(
                    {f"{key}_{index}": part for index, part in enumerate(value.flatten())}
                )
            else:
                entries[key] = value.sum() if isinstance(value, Tensor) else float(value)
        entries.update({"sample_size": values["sample_size"]} if self._mark else {})
        # The task reads the values that start with an underscore, under their own names.
        return {key if key.startswith("_") else self._mark + key: x for key, x in entries.items()}

    def _implied_entries(self, output: Values) -> Values:
        return {self._mark + key + WEIGHT_SUFFIX: 1 for key in self._own(output) if _is_mean(key)}

    def log(self, totals: Totals) -> None:
        metrics, totals = fairseq_metrics(), self._own(totals)
        if self._mark and not totals:
            return
        metrics.log_scalar_sum(_SIZE, float(totals.get("sample_size", 0)))
        if totals.get("count", 0) > 0 and "accuracy" not in totals:
            pair = torch.tensor([totals.get("correct", 0), totals["count"]], dtype=torch.float64)
            name = self._own_name("accuracy")
            log_scores(name, pair, {name: _share}, 5)
        for key in totals:
            if _is_mean(key):
                Mean(key).log(totals)
            elif key.removeprefix("_").startswith(_TERM):
                name, total = key.removeprefix("_"), totals[key]
                if not math.isfinite(total):
                    logger.warning(f"the loss {name.removeprefix(_TERM)!r} is {float(total)}")
                metrics.log_scalar_sum(f"_{name}", float(total))
        for meters in metrics.get_active_aggregators():
            terms = [key for key in meters if key.startswith(f"_{_TERM}")]
            for hidden in terms:
                taken = is_of_another_kind(meters, hidden[1:], derived=True) or hidden[1:] in meters
                if not taken and (len(terms) > 1 or hidden[1:] in totals):
                    derived = metrics.MetersDict._DerivedMeter(partial(_term_per_sample, hidden))
                    meters.add_meter(hidden[1:], derived, 10)

"""The one reducer: from a batch's values to a logging output, and from many of those to meters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ._statistic import Statistic, Values

PEAK_SUFFIX = ":max"
"""Marks the entries that combine by maximum. All others add up."""


def encode(statistics: Iterable[Statistic], values: Values) -> dict[str, Any]:
    """One batch's logging output. It never reads a tensor's value, so the host does not wait."""
    entries: dict[str, Any] = {}
    with torch.no_grad():
        for statistic in statistics:
            entries.update(statistic.encode(values))
        # Copies, because the task multiplies the loss in place.
        return {
            key: value.detach().clone() if isinstance(value, Tensor) else value
            for key, value in entries.items()
        }


def combine(
    statistics: Sequence[Statistic], logging_outputs: Iterable[Values], device: torch.device
) -> dict[str, Tensor]:
    """Join logging outputs, whose keys may differ, into one of fp64 tensors."""
    totals: dict[str, Tensor] = {}
    for output in logging_outputs:
        implied = {k: v for one in statistics for k, v in one._implied_entries(output).items()}
        for key, value in {**implied, **output}.items():
            entry = torch.as_tensor(value, dtype=torch.float64, device=device)
            if key not in totals:
                totals[key] = entry
            elif key.endswith(PEAK_SUFFIX):
                totals[key] = torch.maximum(totals[key], entry)
            elif entry.numel() == totals[key].numel():
                totals[key] = totals[key] + entry.reshape(totals[key].shape)
            else:
                raise ValueError(
                    f"the statistic {key!r} has shape {tuple(totals[key].shape)} in one batch and "
                    f"{tuple(entry.shape)} in another; give it the same shape in every batch"
                )
    return totals


def log(statistics: Sequence[Statistic], logging_outputs: Sequence[Values]) -> None:
    # A task may add entries of its own, of any type.
    numeric = (
        {key: value for key, value in output.items() if isinstance(value, Tensor | Real)}
        for output in logging_outputs
    )
    totals = combine(statistics, numeric, torch.device("cpu"))
    for statistic in statistics:
        statistic.log(totals)

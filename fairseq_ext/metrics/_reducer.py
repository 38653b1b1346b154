"""The one reducer: from a batch's values to a logging output, and from many of those to meters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ._statistic import Statistic, Values

PEAK_SUFFIX = ":max"
"""Marks the entries that combine by maximum."""
ROWS_SUFFIX = ":rows"
"""Marks the entries that are joined along their first dimension. All others add up."""


class Peak(Tensor):
    """Its `+` takes the maximum, since a task may add logging outputs up itself, from 0."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __add__(self, other: Any) -> Tensor:
        return torch.maximum(self, other).as_subclass(Peak) if isinstance(other, Tensor) else self

    __radd__ = __iadd__ = __add__


def detached(entries: Values) -> dict[str, Any]:
    """Copies, because the task multiplies the loss in place."""
    copies = dict(entries)
    for key, value in entries.items():
        if isinstance(value, Tensor):
            copy = value.detach().clone()
            copies[key] = copy.as_subclass(Peak) if key.endswith(PEAK_SUFFIX) else copy
    return copies


def with_weights(statistics: Iterable[Statistic], output: Values) -> dict[str, Any]:
    implied = {k: v for one in statistics for k, v in one._implied_entries(output).items()}
    return {**output, **{key: value for key, value in implied.items() if key not in output}}


def on_host(outputs: Iterable[Values]) -> list[dict[str, Tensor]]:
    """The numeric entries as fp64 tensors on the CPU, for one wait per device."""
    # A task may add entries of its own, of any type.
    results: list[dict[str, Tensor]] = []
    waiting: dict[torch.device, list[tuple[dict[str, Tensor], str]]] = {}
    for output in outputs:
        results.append(result := {})
        for key, value in output.items():
            if isinstance(value, Tensor):
                result[key] = value.detach()
                waiting.setdefault(value.device, []).append((result, key))
            elif isinstance(value, Real):
                result[key] = torch.tensor(value, dtype=torch.float64, device="cpu")
    for places in waiting.values():
        parts = [result[key].flatten().double() for result, key in places]
        arrived = torch.cat(parts).cpu().split([len(part) for part in parts])
        for (result, key), part in zip(places, arrived, strict=True):
            result[key] = part.view(result[key].shape)
    return results


class Sums(dict[str, Tensor]):
    """An entry whose shape varies is an error only once it is read: it may be a task's own."""

    def __init__(self) -> None:
        super().__init__()
        self._clashes: dict[str, tuple[int, ...]] = {}

    def add(self, key: str, entry: Tensor) -> None:
        total = self.get(key)
        if total is None:
            self[key] = entry
        elif key.endswith(ROWS_SUFFIX):
            self[key] = torch.cat([total, entry])
        elif entry.numel() != total.numel():
            self._clashes[key] = tuple(entry.shape)
        else:
            join = torch.maximum if key.endswith(PEAK_SUFFIX) else torch.add
            self[key] = join(total, entry.reshape(total.shape))

    def __getitem__(self, key: str) -> Tensor:
        total = super().__getitem__(key)
        if key in self._clashes:
            raise ValueError(
                f"the statistic {key!r} has shape {tuple(total.shape)} in one batch and "
                f"{self._clashes[key]} in another; give it the same shape in every batch"
            )
        return total


def combine(statistics: Sequence[Statistic], logging_outputs: Iterable[Values]) -> Sums:
    """Join logging outputs, whose keys may differ."""
    totals = Sums()
    for output in on_host(with_weights(statistics, output) for output in logging_outputs):
        for key, entry in output.items():
            totals.add(key, entry)
    return totals


def log(statistics: Sequence[Statistic], logging_outputs: Sequence[Values]) -> None:
    statistics = distinct(statistics)
    totals = combine(statistics, logging_outputs)
    for statistic in statistics:
        statistic.log(totals)


def distinct(statistics: Sequence[Statistic]) -> list[Statistic]:
    """A subclass may repeat a declaration of its base."""
    return [one for index, one in enumerate(statistics) if one not in statistics[:index]]

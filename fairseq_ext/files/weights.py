"""A file of one weight per line."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import InputError
from .text import TextFile

_LARGEST = float(np.finfo(np.float32).max)


def _numbers(file: TextFile) -> Iterator[float]:
    blank = None
    for number, line in enumerate(file, 1):
        if not (text := line.strip()):
            blank = blank or number
            continue
        if blank:
            raise file.error(blank, "it is empty; give each sentence a weight, such as 1")
        try:
            weight = float(text)
        except ValueError:
            weight = np.nan
        if not 0 <= weight <= _LARGEST:
            raise file.error(
                number, f"a weight must be one finite number of at least 0, got {text[:40]!r}"
            )
        yield weight


def read_weights(path: Path, lines: int, corpus: str) -> np.ndarray:
    """One for each of the `lines` of `corpus`."""
    file = TextFile(path)
    weights = np.fromiter(_numbers(file), np.float32)
    if len(weights) != lines:
        raise file.error(
            min(len(weights), lines) + 1,
            f"the file has {len(weights):,} weights, but {corpus} has {lines:,} lines; give one "
            "for each, in their order",
        )
    if not weights.any():
        raise InputError(f"every weight in {path} is 0, so nothing would be trained")
    return weights

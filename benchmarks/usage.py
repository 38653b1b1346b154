"""The peak memory of whole programs."""

from __future__ import annotations

import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def _call(start: Callable[[], T]) -> tuple[T, float]:
    result = start()
    return result, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def peak_megabytes_of(start: Callable[[], T]) -> tuple[T, float]:
    """Call `start`, which runs a program and waits for it. Gives its result and that peak."""
    # Not forked, since a program's peak memory begins at that of the process that started it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, start).result()

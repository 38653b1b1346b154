"""The CPU time and peak memory of whole programs."""

from __future__ import annotations

import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Usage(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


def _call(start: Callable[[], T]) -> tuple[T, Usage]:
    result = start()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return result, Usage(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def usage_of(start: Callable[[], T]) -> tuple[T, Usage]:
    """Call `start`, which runs a program and waits for it. Gives its result and what that used."""
    # Not forked, since a program's peak memory begins at that of the process that started it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, start).result()

"""A measurement with glibc's default allocator, and again with freed memory kept.

By default glibc gives each large tensor back to the kernel, so whoever makes more of them pays for
more page faults. jemalloc and tcmalloc keep them, as a GPU's allocator does.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest.mock import patch

T = TypeVar("T")
Both = tuple[T, T]
"""By default, and with freed memory kept."""

_KEEP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}


def keeps_freed_memory() -> bool:
    return _KEEP.items() <= os.environ.items()


def both_ways(measure: Callable[..., T], *args: Any) -> Both[T]:
    """Each in a new process, since the allocator reads its settings at the start."""
    others = {name: value for name, value in os.environ.items() if name not in _KEEP}

    def under(settings: dict[str, str]) -> T:
        with (
            patch.dict(os.environ, others | settings, clear=True),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            return pool.submit(measure, *args).result()

    return under({}), under(_KEEP)

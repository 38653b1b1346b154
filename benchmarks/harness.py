"""Time and peak memory of contenders that take turns in one process, so noise slows all alike."""

from __future__ import annotations

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.allocators import Both, both_ways, keeps_freed_memory

Step = Callable[[], object]


class Result(NamedTuple):
    seconds: float
    megabytes: float


def resident_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def _release_memory() -> None:
    gc.collect()
    if not keeps_freed_memory():
        ctypes.CDLL(None).malloc_trim(0)


def measure(step: Step, device: str = "cpu") -> Result:
    """One step's time, and how far memory rose above what was in use before it."""
    if device != "cpu":
        return _measure_on_gpu(step)
    _release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Linux: start the peak afresh
    before, started = resident_megabytes("VmRSS"), time.perf_counter()
    step()
    return Result(time.perf_counter() - started, resident_megabytes("VmHWM") - before)


def _measure_on_gpu(step: Step) -> Result:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, started = torch.cuda.memory_allocated(), time.perf_counter()
    step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    return Result(seconds, (torch.cuda.max_memory_allocated() - before) / 2**20)


def compare(steps: Mapping[str, Step], rounds: int = 5, device: str = "cpu") -> dict[str, Result]:
    """Each step's best time and highest memory, after one round of warming up."""
    _, *turns = [
        {name: measure(step, device) for name, step in steps.items()} for _ in range(rounds + 1)
    ]
    return {
        name: Result(min(t[name].seconds for t in turns), max(t[name].megabytes for t in turns))
        for name in steps
    }


def _build_and_compare(build: Callable[[], Mapping[str, Step]], rounds: int) -> dict[str, Result]:
    return compare(build(), rounds)


def compare_both_ways(
    build: Callable[[], Mapping[str, Step]], rounds: int = 5
) -> Both[dict[str, Result]]:
    return both_ways(_build_and_compare, build, rounds)

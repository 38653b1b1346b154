"""Time and peak memory of contenders, each in a process of its own.

The processes take turns, one step each per round, so that a noisy machine slows them all alike.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import re
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

Step = Callable[[], object]
Contender = Callable[[], Step]
"""Makes the inputs, and returns the step to measure. It must be picklable."""


class Result(NamedTuple):
    seconds: float
    megabytes: float


def resident_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def _release_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def measure(step: Step, device: str = "cpu") -> Result:
    """One step's time, and how far memory rose above what was in use before it."""
    _release_memory()
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # Linux: start the peak afresh
        before = resident_megabytes("VmRSS")
    else:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 2**20
    started = time.perf_counter()
    step()
    if device != "cpu":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    peak = (
        resident_megabytes("VmHWM")
        if device == "cpu"
        else torch.cuda.max_memory_allocated() / 2**20
    )
    _release_memory()
    return Result(seconds, peak - before)


def _serve(contender: Contender, device: str, pipe: Connection) -> None:
    step = contender()
    while pipe.recv():
        pipe.send(measure(step, device))
        if device != "cpu":
            torch.cuda.empty_cache()


def compare(
    contenders: Mapping[str, Contender], rounds: int = 5, device: str = "cpu"
) -> dict[str, Result]:
    """Each contender's best time and highest memory, after one round of warming up."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(contender, device, theirs)))
        processes[-1].start()
        theirs.close()
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    try:
        for _ in range(rounds + 1):
            for name, pipe in pipes.items():
                pipe.send(True)
                try:
                    results[name].append(pipe.recv())
                except (EOFError, ConnectionError):
                    raise SystemExit(f"the contender {name!r} failed; see above") from None
    finally:
        for process in processes:
            process.terminate()
            process.join()
    return {
        name: Result(min(r.seconds for r in runs[1:]), max(r.megabytes for r in runs[1:]))
        for name, runs in results.items()
    }

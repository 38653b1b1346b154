"""What an update costs the host: the CPU time of the real trainer, on tiny tensors.

Our heads take the path that they take on a GPU, but their kernels are not launched.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from benchmarks.harness import Step
from benchmarks.recipes import RECIPES
from benchmarks.report import table
from benchmarks.updates import Updates
from fairseq_ext.functional._engine import backends
from fairseq_ext.functional._triton import launchers

K = TypeVar("K")


def _launch(name: str, programs: int, *arguments: Any, **_: Any) -> None:
    """Leaves finite statistics, so that no update is skipped. Most share one tensor."""
    if name == "measure_softmax":
        max_logit, argmax = arguments[4:6]
        max_logit._base.fill_(1)
        argmax.zero_()
    elif name == "measure_divergences":
        arguments[-1]._base.fill_(1)


@contextmanager
def stubbed_launches() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with (
            patch.multiple(backends, _KERNEL_DEVICE="cpu", kernels_agree=lambda *_: True),
            patch.object(launchers, "_launch", _launch),
        ):
            yield
    finally:
        torch.set_num_threads(threads)


def in_turns(steps: Mapping[K, Step], turns: int) -> dict[K, list[float]]:
    """The CPU seconds of each turn, after three to warm up."""
    seconds: dict[K, list[float]] = {name: [] for name in steps}
    for name, step in list(steps.items()) * (3 + turns):
        started = time.thread_time()
        step()
        seconds[name].append(time.thread_time() - started)
    return {name: own[3:] for name, own in seconds.items()}


def python_calls(step: Step) -> int:
    events: list[str] = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    return events.count("call")


def by_recipe(turns: int = 10) -> str:
    rows = []
    for name, recipe in RECIPES.items():
        rows.append([name])
        with stubbed_launches():
            how = ((False, "adam"), (True, "fused_adam"))
            runs = [Updates(recipe.tiny().flags(*own), "--cpu") for own in how]
            for update_freq in (1, 8):
                steps = {run: partial(run, update_freq) for run in runs}
                stock, ours = in_turns(steps, turns * (3 if update_freq == 1 else 1)).values()
                ratio = median(a / b for a, b in zip(ours, stock, strict=True))
                if update_freq == 1:
                    rows[-1].append(" → ".join(f"{1000 * median(x):.0f}" for x in (stock, ours)))
                rows[-1].append(f"{ratio:.2f}")
    return table(["Recipe", "Host ms", "× stock", "× stock, 8 batches"], rows)

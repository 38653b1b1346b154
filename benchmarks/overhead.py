"""What statistics cost. It is far below this machine's noise, so their own code is timed."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.report import table
from benchmarks.training import FUSED, full_vocabulary
from benchmarks.updates import Updates
from examples.translation import pipeline

UPDATES = 20


def running_statistics(multi30k: Path) -> str:
    run = Updates(
        full_vocabulary(multi30k),
        f"--criterion {FUSED} {pipeline.transformer()} --max-tokens 2048 --cpu",
        f"--max-update {UPDATES} --report-accuracy --running-statistics",
    )
    task, criterion = run.trainer.task, run.trainer.get_criterion()
    spent: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter_ns()
            result = function(*args, **kwargs)
            spent[name] += time.perf_counter_ns() - started
            return result

        return call

    hooks, reporter = criterion._hooks, criterion._reporter
    monitor = hooks.monitor
    hooks.monitor = lambda trainer, update: monitor(trainer, timed("bare", update))
    reporter.output = timed("declared", reporter.output)
    task.reduce_metrics = timed("declared", task.reduce_metrics)
    for _ in range(UPDATES):
        timed("update", run)()
    costs = {
        "whole update": spent["update"],
        "declared statistics": spent["declared"],
        "`--running-statistics`": spent["update"] - spent["bare"],
    }
    rows = [
        [name, f"{nanoseconds / UPDATES / 1e6:.2f}", f"{nanoseconds / spent['update']:.2%}"]
        for name, nanoseconds in costs.items()
    ]
    return table(["Part", "Milliseconds per update", "Share"], rows)

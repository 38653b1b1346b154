"""What statistics cost. It is far below this machine's noise, so their own code is timed."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.report import table
from benchmarks.training import FUSED, full_vocabulary
from examples.commands import USER_DIR, arguments
from examples.translation import pipeline

UPDATES = 20


def running_statistics(multi30k: Path) -> str:
    from fairseq import options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.logging import metrics
    from fairseq.trainer import Trainer

    flags = arguments(
        *(full_vocabulary(multi30k), "--user-dir", USER_DIR, "--criterion", FUSED),
        f"{pipeline.transformer()} --max-tokens 2048 --optimizer adam --lr 1e-3 --cpu",
        f"--num-workers 0 --max-update {UPDATES} --report-accuracy --running-statistics",
    )
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), flags)
    )
    task = tasks.setup_task(cfg.task)
    criterion = task.build_criterion(cfg.criterion)
    trainer = Trainer(cfg, task, task.build_model(cfg.model), criterion)
    spent: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started = time.perf_counter_ns()
            result = function(*args)
            spent[name] += time.perf_counter_ns() - started
            return result

        return call

    monitor = criterion._run_update
    criterion._run_update = lambda trainer, update: monitor(trainer, timed("bare", update))
    criterion._encode = timed("declared", criterion._encode)
    task.reduce_metrics = timed("declared", task.reduce_metrics)
    batches = trainer.get_train_iterator(epoch=1).next_epoch_itr()
    for _ in range(UPDATES):
        with metrics.aggregate("train_inner"):
            timed("update", trainer.train_step)([next(batches)])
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

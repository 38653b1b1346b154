"""What weighted data and a log by corpus cost."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.report import table
from benchmarks.training import FUSED, full_vocabulary
from benchmarks.updates import Updates
from examples.translation import pipeline

PAIRS, TURNS = 200, 30


def head() -> str:
    """The median of each turn's ratio, since a difference this small is within the noise."""
    heads: dict[str, contenders.Loss] = {
        "cross-entropy": contenders.fused_cross_entropy,
        "R3F": contenders.fused_two_view,
    }
    rows = []
    for views, (name, loss) in enumerate(heads.items(), 1):
        inputs = contenders.Problem(vocab=10240).inputs(views)
        weighted = partial(loss, position_weight=torch.rand(len(inputs[0])))
        steps = [contenders.step_of(one, inputs) for one in (loss, weighted)]
        _, *turns = [[timeit(step, number=1) for step in steps] for _ in range(TURNS + 1)]
        seconds = (f"{median(column):.3f}" for column in zip(*turns, strict=True))
        rows.append([name, *seconds, f"{median(b / a for a, b in turns):.3f}"])
    return table(["Head", "Unweighted, s", "Weighted, s", "Ratio"], rows)


def _link_pairs(data: Path, folder: Path) -> str:
    """Each pair is a copy of the validation set."""
    languages = [f"l{number}" for number in range(PAIRS)]
    (folder / "dict.en.txt").symlink_to(data / "dict.tgt.txt")
    for language in languages:
        (folder / f"dict.{language}.txt").symlink_to(data / "dict.tgt.txt")
        for side in (language, "en"):
            for kind in ("bin", "idx"):
                link = folder / f"train.{language}-en.{side}.{kind}"
                link.symlink_to(data / f"valid.src-tgt.tgt.{kind}")
    pairs = ",".join(f"{language}-en" for language in languages)
    names = ",".join(["en", *languages])
    return f"--task translation_multi_simple_epoch --langs {names} --lang-pairs {pairs}"


def report_by_corpus(multi30k: Path) -> str:
    from fairseq_ext.adapters.corpora.collaters import ByPart
    from fairseq_ext.functional import ObjectiveOutput

    spent: Counter[bool] = Counter()
    pairs: list[int] = []

    def time_calls(owner: Any, name: str, on: bool) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            spent[on] += time.perf_counter() - started  # type: ignore[assignment]
            if on and name == "_reduce_and_log_stats":
                pairs.append(sum(key.startswith("nll_loss_") for key in result))
            return result

        setattr(owner, name, call)

    with TemporaryDirectory() as folder:
        task = _link_pairs(full_vocabulary(multi30k).resolve(), Path(folder))
        flags = f"{task} --criterion {FUSED} {pipeline.transformer()} --max-tokens 4096 --cpu"
        runs = {
            on: Updates(Path(folder), flags, "--data-buffer-size 0", "--report-by-corpus" * on)
            for on in (False, True)
        }
        for on, run in runs.items():
            run()
            time_calls(run.trainer.get_criterion()._reporter, "output", on)
            time_calls(run.trainer, "_reduce_and_log_stats", on)
        time_calls(runs[False].trainer.task.dataset("train").datasets[0], "collater", False)
        time_calls(ByPart, "__call__", True)
        time_calls(ObjectiveOutput, "nll_by_position", True)
        turns = [[timeit(run, number=1) for run in runs.values()] for _ in range(TURNS)]
    whole, added = fmean(plain for plain, _ in turns), (spent[True] - spent[False]) / TURNS
    row = [
        f"{fmean(pairs):.0f}",
        f"{1000 * whole:.0f}",
        f"{1000 * added:.2f}",
        f"{added / whole:.2%}",
    ]
    header = ["Pairs per batch", "Update, ms", "Added, ms", "Share", "Ratio of whole updates"]
    return table(header, [[*row, f"{median(b / a for a, b in turns):.3f}"]])

"""Whole `--fp16` updates of fairseq's recipes, with each criterion and each optimiser."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.training import TOLERANCE, run_module
from benchmarks.recipes import RECIPES
from benchmarks.report import table

_HEADER = ["Mean loss", "ms", "Speed", "ms at `--update-freq 8`", "Speed", "Peak GB"]


def _row(report: Report, name: str, run: Any, stock: Any) -> list[str]:
    if not run:
        return ["out of memory", *[""] * (len(_HEADER) - 1)]
    row = [f"{run['loss']:.3f}"]
    if stock and run is not stock:
        right = abs(run["loss"] - stock["loss"]) <= TOLERANCE * stock["loss"]
        row[0] += f" {report.verdict(name, right)}"
    for place, seconds in enumerate(run["seconds"]):
        row += [
            f"{1000 * seconds:.1f}",
            f"{stock['seconds'][place] / seconds:.2f}" if stock else "",
        ]
    return [*row, f"{run['peak'] / 2**30:.1f}" if run["peak"] else ""]


def _write_table(report: Report, name: str, log: str) -> None:
    """The first contender is stock."""
    runs = [json.loads(line) for line in re.findall(r"^timed: (.*)$", log, re.MULTILINE)]
    rows = [[label, *_row(report, f"{name}, {label}", run, runs[0][1])] for label, run in runs]
    if rows:
        report.write(table(["Criterion and optimiser", *_HEADER], rows))


def of_recipes(report: Report, scratch: Path, device: str, names: Iterable[str] = RECIPES) -> None:
    for name in names:
        report.write(f"### Whole updates: {name}")
        log = report.folder / (re.sub(r"\W+", "-", f"updates {name}") + ".log")
        log.write_text("")
        with report.attempt(f"whole updates of {name}", seconds=90):
            run_module("timed_updates", [name, device], scratch, log)
        _write_table(report, name, log.read_text(encoding="utf-8", errors="replace"))

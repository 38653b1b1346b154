"""The table of whole updates, by the model of an H100. None is a timing."""

from __future__ import annotations

from benchmarks.counts import interpreted
from benchmarks.recipes import RECIPES
from benchmarks.report import table
from benchmarks.update_model import cost_of

_CONTENDERS = ((False, "adam"), (False, "apex"), (True, "adam"), (True, "fused_adam"))


def _row(name: str) -> list[str]:
    stock, apex, alone, ours = (cost_of(RECIPES[name], *how) for how in _CONTENDERS)
    speeds = (
        stock.seconds / ours.seconds,
        stock.seconds / alone.seconds,
        stock.seconds / apex.seconds,
        stock.seconds_at(8) / ours.seconds_at(8),
    )
    return [
        name,
        " → ".join(f"{1000 * x.seconds:.1f}" for x in (stock, ours)),
        *(f"{speed:.2f}" for speed in speeds),
        " → ".join(f"{x.peak_bytes / 2**30:.1f}" for x in (stock, ours)),
        f"{ours.peak_bytes / stock.peak_bytes:.2f}",
    ]


def _table() -> str:
    speeds = ["Speed", "Criterion alone", "apex alone", "8 batches"]
    return table(["Recipe", "Modelled ms", *speeds, "Peak GB", "× stock"], map(_row, RECIPES))


def tables() -> str:
    return interpreted(_table)

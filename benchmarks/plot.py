"""The README's plot, drawn from the published tables."""

from __future__ import annotations

from benchmarks.report import OURS, PAGE, published_rows
from fairseq_ext.tools.files.atomic import atomic_file

_HEADS = {"cross-entropy": "Cross-entropy, V 32768", "r3f": "R3F, V 10240"}
_COLUMNS = {1: "extra MB", 3: "seconds", 5: "seconds, memory kept"}


def draw() -> None:
    from matplotlib.figure import Figure

    tables = {title: published_rows(name) for name, title in _HEADS.items()}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    grid = figure.subplots(
        2, 3, sharey="row", height_ratios=[len(rows) for rows in tables.values()]
    )
    for (title, rows), panels in zip(tables.items(), grid, strict=True):
        rows = rows[::-1]
        colours = ["#1f6feb" if row[0] == OURS else "#afb8c1" for row in rows]
        for axes, (column, unit) in zip(panels, _COLUMNS.items(), strict=True):
            values = [float(row[column].replace(",", "") or 0) for row in rows]
            bars = axes.barh([row[0] for row in rows], values, color=colours)
            axes.bar_label(bars, [row[column] for row in rows], padding=3)
            axes.set_title(f"{title}: {unit}" if column == 1 else unit, fontsize=10, loc="left")
            axes.set(xticks=[], xlim=(0, 1.18 * max(values)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    with atomic_file(PAGE.with_suffix(".png")) as draft:
        figure.savefig(draft, dpi=110)

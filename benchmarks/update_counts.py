"""The tables of whole updates, by the model of an H100. None is a timing."""

from __future__ import annotations

from benchmarks.counts import interpreted
from benchmarks.recipes import RECIPES
from benchmarks.report import table
from benchmarks.update_model import UpdateCost, cost_of

_Costs = dict[str, list[UpdateCost]]
_CONTENDERS = ((False, "adam"), (False, "apex"), (True, "adam"), (True, "fused_adam"))


def _updates(costs: _Costs, update_freq: int) -> str:
    rows = []
    for name, own in costs.items():
        stock, apex, alone, ours = (1000 * cost.seconds_at(update_freq) for cost in own)
        theirs, *_, peak = (cost.peak_at(update_freq) / 2**30 for cost in own)
        speeds = (f"{x:.2f}" for x in (stock / ours, stock / alone, stock / apex, apex / ours))
        memory = f"{theirs:.1f} → {peak:.1f}", f"{peak / theirs:.2f}"
        rows.append([name, f"{stock:.1f} → {ours:.1f}", *speeds, *memory])
    header = [
        "Modelled ms",
        "Speed",
        "The criterion alone",
        "apex's Adam alone",
        "Ours over apex's",
    ]
    return table([f"`--update-freq {update_freq}`", *header, "Peak GB", "× stock"], rows)


def _optimizers(costs: _Costs) -> str:
    rows = [
        [
            name,
            f"{ours.parameters / 1e6:.0f}",
            f"{1000 * stock.optimizer_seconds:.1f} → {1000 * ours.optimizer_seconds:.1f}",
            " → ".join(f"{x.optimizer_bytes / x.parameters:.1f}" for x in (stock, ours)),
            f"{stock.optimizer_launches:,} → {ours.optimizer_launches:,}",
            f"{ours.optimizer_launches / stock.optimizer_launches:.3f}",
        ]
        for name, (stock, *_, ours) in costs.items()
    ]
    header = ["Millions in use", "Modelled ms", "Bytes for each", "Launches", "× stock"]
    return table(["The optimiser", *header], rows)


def _tables() -> str:
    costs = {name: [cost_of(x, *how) for how in _CONTENDERS] for name, x in RECIPES.items()}
    return "\n\n".join([_updates(costs, 1), _updates(costs, 8), _optimizers(costs)])


def tables() -> str:
    return interpreted(_tables)

"""R3F and R-Drop as their authors write them, on plain logits and on deferred ones."""

from __future__ import annotations

import importlib
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.allocators import keeps_freed_memory
from benchmarks.contenders import SMOOTHING, Loss, Problem, step_of
from benchmarks.counter import Cost, count
from benchmarks.counts import USUAL, interpreted
from benchmarks.harness import Step, compare_both_ways
from benchmarks.host import in_turns, stubbed_launches
from benchmarks.recipes import FOREIGN, RECIPES, Recipe
from benchmarks.report import OURS, table
from benchmarks.update_model import cost_of
from benchmarks.updates import Updates
from fairseq_ext.functional import deferring
from fairseq_ext.functional._engine import backends, blocks

_CPU = Problem(2048, 512, 16384)
_PAD = 1
_CONTENDERS = ((False, "adam"), (True, "adam"), (True, "fused_adam"))


def _foreign() -> Any:
    from fairseq.utils import import_user_module

    import_user_module(Namespace(user_dir=str(Path(__file__).parent / "foreign")))
    return importlib.import_module("foreign")


def _smoothed(logits: Tensor, target: Tensor) -> Tensor:
    log_probs = F.log_softmax(logits, -1, dtype=torch.float32)
    return _foreign().stock.label_smoothed_nll_loss(log_probs, target, SMOOTHING, _PAD)[0]


def _r3f(clean: Tensor, noised: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    loss = _smoothed(logits := F.linear(clean, weight), target)
    return loss + len(target) * _foreign().symmetric_kl(F.linear(noised, weight), logits)


def _rdrop(first: Tensor, second: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(torch.cat([first, second]), weight)
    loss = _smoothed(logits, torch.cat([target, target]))
    return loss + 5 * _foreign().masked_kl(logits, target[:, None] == _PAD)


FORMULAS = {"R3F": _r3f, "R-Drop": _rdrop}


def _fused(loss: Loss, *inputs: Tensor) -> Tensor:
    """As `fused_<name>` runs a criterion."""
    from fairseq_ext.criterions._stock_loss import three_products

    with three_products(), deferring(lambda shape: shape == inputs[-2].shape):
        return loss(*inputs)


def _inputs(problem: Problem) -> list[Tensor]:
    """A tenth of the positions are padding."""
    *leaves, target = problem.inputs(views=2)
    return [
        *leaves,
        target.masked_fill(torch.arange(len(target)).to(target.device) % 10 == 0, _PAD),
    ]


def _steps(formula: Loss) -> dict[str, Step]:
    inputs = _inputs(_CPU)
    steps = {OURS: step_of(partial(_fused, formula), inputs)}
    if keeps_freed_memory():
        steps["compiled"] = patch.object(blocks, "_COMPILED_DEVICE", "cpu")(steps[OURS])
    return {**steps, "plain": step_of(formula, inputs)}


def on_the_cpu(name: str) -> str:
    usual, kept = compare_both_ways(partial(_steps, FORMULAS[name]), rounds=2)
    ours, plain = usual[OURS], usual["plain"]
    memory = (
        f"{plain.megabytes:,.0f} → {ours.megabytes:,.0f}",
        f"{ours.megabytes / plain.megabytes:.2f}",
    )
    times = f"{plain.seconds:.2f} → {ours.seconds:.2f}", f"{plain.seconds / ours.seconds:.2f}"
    speeds = (f"{kept['plain'].seconds / kept[x].seconds:.2f}" for x in (OURS, "compiled"))
    header = ["Extra MB", "× plain", "Seconds", "Speed", "Speed, kept", "Compiled, kept"]
    return table([str(_CPU), *header], [[name, *memory, *times, *speeds]])


def _head(loss: Loss) -> Cost:
    with patch.multiple(backends, _KERNEL_DEVICE="meta", kernels_agree=lambda *_: True):
        return count(lambda: step_of(loss, _inputs(USUAL)))


def _counted_heads() -> str:
    rows, logits = [], USUAL.tokens * USUAL.vocab
    for name, formula in FORMULAS.items():
        plain, ours = costs = _head(formula), _head(partial(_fused, formula))
        rows.append(
            [
                name,
                " → ".join(f"{x.multiply_adds / (2 * logits * USUAL.dim):.3g}" for x in costs),
                " → ".join(f"{x.bytes / logits:.0f}" for x in costs),
                " → ".join(str(x.launches) for x in costs),
                " → ".join(f"{x.peak_bytes / 2**20:,.0f}" for x in costs),
                f"{ours.peak_bytes / plain.peak_bytes:.2f}",
                f"{plain.modelled_seconds / ours.modelled_seconds:.2f}",
            ]
        )
    header = ["Products per view", "Bytes per logit", "Launches", "Extra MB", "× plain"]
    return table([str(USUAL), *header, "Modelled speed"], rows)


def _recipes() -> dict[str, Recipe]:
    names = {"R3F": "plain_r3f", "R-Drop": "plain_rdrop"}
    return {
        title: RECIPES["WMT big"]._replace(stock=f"{x} {FOREIGN}", fused=f"fused_{x} {FOREIGN}")
        for title, x in names.items()
    }


def _counted_updates() -> str:
    rows = []
    for name, recipe in _recipes().items():
        plain, ours, both = (cost_of(recipe, *how) for how in _CONTENDERS)
        times = f"{1000 * plain.seconds:.1f} → {1000 * ours.seconds:.1f}"
        speeds = (f"{plain.seconds / x.seconds:.2f}" for x in (ours, both))
        peaks = f"{plain.peak_bytes / 2**30:.1f} → {ours.peak_bytes / 2**30:.1f}"
        rows.append([name, times, *speeds, peaks])
    return table(["WMT big", "Modelled ms", "Speed", "With `fused_adam`", "Peak GB"], rows)


def _counted() -> str:
    return f"{_counted_heads()}\n\n{_counted_updates()}"


def _host_seconds(recipe: Recipe, turns: int) -> list[list[float]]:
    recipe = recipe.tiny()
    with stubbed_launches(), patch.object(blocks, "_COMPILED_DEVICE", "cpu"):
        runs = {how: Updates(recipe.flags(*how), "--cpu") for how in _CONTENDERS}
        return list(in_turns(runs, turns).values())


def _on_the_host(turns: int = 30) -> str:
    rows = []
    for name, recipe in _recipes().items():
        plain, *ours = _host_seconds(recipe, turns)
        ratios = (median(a / b for a, b in zip(x, plain, strict=True)) for x in ours)
        times = f"{1000 * median(plain):.0f} → {1000 * median(ours[0]):.0f}"
        rows.append([name, times, *(f"{x:.2f}" for x in ratios)])
    return table(["WMT big", "CPU ms", "× plain", "With `fused_adam`"], rows)


def counted() -> str:
    """And the host's time, which is measured."""
    return f"{interpreted(_counted)}\n\n{_on_the_host()}"

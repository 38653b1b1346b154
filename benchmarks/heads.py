"""The loss heads on the CPU, beside their peers and their bare matrix products."""

from __future__ import annotations

import time
from functools import partial
from statistics import quantiles
from timeit import timeit
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from benchmarks import contenders
from benchmarks.allocators import both_ways
from benchmarks.contenders import HEADS, Problem, bare_products, step_of
from benchmarks.harness import Step, compare, compare_both_ways, measure
from benchmarks.report import OURS, ratio_table, table

TWO_VIEWS = Problem(vocab=10240)


def _cross_entropy() -> dict[str, Step]:
    inputs, padded = Problem().inputs(), Problem(padding=0.3).inputs()
    return {
        "bare products": bare_products(inputs),
        OURS: step_of(contenders.fused_cross_entropy, inputs),
        "stock fairseq": step_of(contenders.stock_cross_entropy, inputs),
        f"{OURS}, 30% padding": step_of(contenders.fused_cross_entropy, padded),
        "F.linear_cross_entropy": step_of(contenders.torch_linear_cross_entropy, inputs),
        "torch.compile": step_of(torch.compile(contenders.torch_cross_entropy), inputs),
    }


def _linear_loss() -> dict[str, Step]:
    inputs = Problem().inputs()
    return {
        OURS: step_of(contenders.fused_cross_entropy, inputs),
        "`linear_loss`": step_of(contenders.custom_cross_entropy, inputs),
        "plain formula": step_of(contenders.torch_cross_entropy, inputs),
    }


def _two_views(scored_views: int = 1) -> dict[str, Step]:
    inputs = TWO_VIEWS.inputs(views=2)
    return {
        "bare products": bare_products(inputs, views=2),
        OURS: step_of(partial(contenders.fused_two_view, scored_views=scored_views), inputs),
        "plain formula": step_of(
            partial(contenders.plain_two_view, scored_views=scored_views), inputs
        ),
    }


def _distillation() -> dict[str, Step]:
    inputs = TWO_VIEWS.teacher_inputs()
    return {
        "bare products": bare_products(inputs, frozen=1),
        OURS: step_of(contenders.fused_distillation, inputs),
        "plain formula": step_of(contenders.plain_distillation, inputs),
    }


def _all_terms() -> dict[str, Step]:
    inputs = TWO_VIEWS.teacher_inputs(views=2)
    return {
        "bare products": bare_products(inputs, views=2, frozen=1),
        OURS: step_of(contenders.fused_all_terms, inputs),
        "plain formula": step_of(contenders.plain_all_terms, inputs),
    }


def _own_term() -> dict[str, Step]:
    inputs = TWO_VIEWS.teacher_inputs(views=2)
    return {
        "bare products": bare_products(inputs, views=2, frozen=1),
        OURS: step_of(contenders.fused_own_term, inputs),
        "plain formula": step_of(contenders.plain_own_term, inputs),
    }


def cross_entropy() -> str:
    return ratio_table(compare_both_ways(_cross_entropy))


def linear_loss() -> str:
    return ratio_table(compare_both_ways(_linear_loss))


def r3f() -> str:
    return ratio_table(compare_both_ways(_two_views))


def rdrop() -> str:
    return ratio_table(compare_both_ways(partial(_two_views, scored_views=2)))


def distillation() -> str:
    return ratio_table(compare_both_ways(_distillation))


def all_terms() -> str:
    return ratio_table(compare_both_ways(_all_terms))


def own_term() -> str:
    return ratio_table(compare_both_ways(_own_term))


_PAIRED = [
    *(("cross-entropy", Problem(1024, vocab=vocab)) for vocab in (32768, 10240, 10216)),
    *(("R3F", Problem(1024, vocab=vocab)) for vocab in (10240, 10216)),
]


def _paired_speed_ups() -> list[str]:
    cells = []
    for name, problem in _PAIRED:
        plain, fused, inputs = HEADS[name]
        steps = [step_of(loss, inputs(problem)) for loss in (plain, fused)]
        _, *turns = [[timeit(step, number=1) for step in steps] for _ in range(21)]
        low, middle, high = quantiles(theirs / ours for theirs, ours in turns)
        cells.append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
    return cells


def paired() -> str:
    """The median of each turn's ratio shows differences that a best time loses in the noise."""
    columns = zip(_PAIRED, *both_ways(_paired_speed_ups), strict=True)
    rows = [[name, f"{problem.vocab:,}", *cells] for (name, problem), *cells in columns]
    return table(["Head", "V", "Speed-up", "Speed-up, kept"], rows)


def scaling() -> str:
    steps = {
        str(tokens): step_of(contenders.fused_cross_entropy, Problem(tokens, vocab=10240).inputs())
        for tokens in (1024, 10240)
    }
    rows = [
        [name, f"{seconds:.2f}", f"{megabytes:.0f}", int(name) * 512 * 4 // 2**20]
        for name, (seconds, megabytes) in compare(steps, rounds=3).items()
    ]
    return table(["Tokens", "Seconds", "Extra MB", "Of which the gradient of `hidden`"], rows)


class _ProductClock(TorchFunctionMode):
    seconds = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("mm", "addmm"):
            self.seconds += time.perf_counter() - started
        return result


def profile() -> str:
    steps = {
        "cross-entropy": step_of(contenders.fused_cross_entropy, Problem().inputs()),
        "R3F": _two_views()[OURS],
        "R-Drop": _two_views(scored_views=2)[OURS],
        "distillation": _distillation()[OURS],
        "all terms": _all_terms()[OURS],
    }
    rows = []
    for name, step in steps.items():
        step()
        with _ProductClock() as clock:
            total = measure(step).seconds
        rows.append([name, f"{total:.2f}", f"{clock.seconds:.2f}", f"{total / clock.seconds:.2f}"])
    return table(["Head", "Seconds", "Of which in matrix products", "Ratio"], rows)

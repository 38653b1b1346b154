"""The loss heads on the CPU, beside their peers and their bare matrix products."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from torch.overrides import TorchFunctionMode

from benchmarks import contenders
from benchmarks.contenders import Problem
from benchmarks.harness import Contender, compare, measure
from benchmarks.report import OURS, ratio_table, table

TWO_VIEWS = Problem(vocab=10240)
ROUNDS = 3


def cross_entropy() -> str:
    problem = Problem()
    peers: dict[str, Contender] = {
        "bare products": partial(contenders.bare_products, problem),
        OURS: partial(contenders.fused_cross_entropy, problem),
        "stock fairseq": partial(contenders.stock_cross_entropy, problem),
        f"{OURS}, 30% padding": partial(contenders.fused_cross_entropy, Problem(padding=0.3)),
        "F.cross_entropy": partial(contenders.torch_cross_entropy, problem),
        "torch.compile": partial(contenders.torch_cross_entropy, problem, compiled=True),
    }
    return ratio_table(compare(peers, ROUNDS))


def _beside_plain(ours: Contender, plain: Contender, **products: int) -> str:
    bare = partial(contenders.bare_products, TWO_VIEWS, **products)
    return ratio_table(compare({"bare products": bare, OURS: ours, "plain formula": plain}, ROUNDS))


def r3f() -> str:
    plain = partial(contenders.plain_two_view, TWO_VIEWS)
    return _beside_plain(partial(contenders.fused_r3f, TWO_VIEWS), plain, views=2)


def rdrop() -> str:
    plain = partial(contenders.plain_two_view, TWO_VIEWS, scored_views=2)
    return _beside_plain(partial(contenders.fused_rdrop, TWO_VIEWS), plain, views=2)


def distillation() -> str:
    contender = partial(contenders.distillation, TWO_VIEWS)
    return _beside_plain(partial(contender, True), partial(contender, False), frozen=1)


def scaling() -> str:
    problems = {str(tokens): Problem(tokens, vocab=10240) for tokens in (1024, 10240)}
    steps = {name: partial(contenders.fused_cross_entropy, p) for name, p in problems.items()}
    rows = [
        [name, f"{seconds:.2f}", f"{megabytes:.0f}", problems[name].tokens * 512 * 4 // 2**20]
        for name, (seconds, megabytes) in compare(steps, ROUNDS).items()
    ]
    return table(["Tokens", "Seconds", "Extra MB", "Of which the gradient of `hidden`"], rows)


class _ProductClock(TorchFunctionMode):
    seconds = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("mm", "addmm", "addmm_", "matmul"):
            self.seconds += time.perf_counter() - started
        return result


def profile() -> str:
    steps = {
        "cross-entropy": partial(contenders.fused_cross_entropy, Problem()),
        "R3F": partial(contenders.fused_r3f, TWO_VIEWS),
        "R-Drop": partial(contenders.fused_rdrop, TWO_VIEWS),
        "distillation": partial(contenders.distillation, TWO_VIEWS, True),
    }
    contenders.fused_r3f(Problem(64, vocab=2048))()  # warms the libraries up
    rows = []
    for name, make_step in steps.items():
        step = make_step()
        with _ProductClock() as clock:
            total = measure(step).seconds
        rows.append([name, f"{total:.2f}", f"{clock.seconds:.2f}", f"{total / clock.seconds:.2f}"])
    return table(["Head", "Seconds", "Of which in matrix products", "Ratio"], rows)

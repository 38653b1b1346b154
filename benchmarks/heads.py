"""The loss heads on the CPU, beside their peers and their bare matrix products."""

from __future__ import annotations

from functools import partial

from benchmarks import contenders
from benchmarks.contenders import Problem
from benchmarks.harness import Contender, compare
from benchmarks.report import OURS, ratio_table, table

TWO_VIEW_PROBLEM = Problem(vocab=10240)


def floors(problem: Problem, **counts: int) -> dict[str, Contender]:
    bare = partial(contenders.bare_products, problem, **counts)
    return {"bare products": bare, "bare products, in tiles": partial(bare, rows=512)}


def cross_entropy() -> str:
    problem = Problem()
    peers = {
        OURS: partial(contenders.fused_cross_entropy, problem),
        f"{OURS}, 30% padding": partial(contenders.fused_cross_entropy, Problem(padding=0.3)),
        "stock fairseq": partial(contenders.stock_cross_entropy, problem),
        "F.cross_entropy": partial(contenders.torch_cross_entropy, problem),
        "torch.compile": partial(contenders.torch_cross_entropy, problem, compiled=True),
    }
    return ratio_table(compare({**peers, **floors(problem)}, rounds=3))


def r3f() -> str:
    peers = {
        OURS: partial(contenders.fused_r3f, TWO_VIEW_PROBLEM),
        "plain formula": partial(contenders.plain_two_view, TWO_VIEW_PROBLEM),
    }
    return ratio_table(compare({**peers, **floors(TWO_VIEW_PROBLEM, views=2)}, rounds=3))


def scaling() -> str:
    problems = {str(tokens): Problem(tokens, vocab=10240) for tokens in (2048, 20480)}
    steps = {name: partial(contenders.fused_cross_entropy, p) for name, p in problems.items()}
    rows = [
        [name, f"{seconds:.2f}", f"{megabytes:.0f}", problems[name].tokens * 512 * 4 // 2**20]
        for name, (seconds, megabytes) in compare(steps, rounds=2).items()
    ]
    return table(["Tokens", "Seconds", "Extra MB", "Of which the gradient of `hidden`"], rows)

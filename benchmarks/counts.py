"""The heads' counted costs in fp16, and their speed by a model of an H100. None is a timing."""

from __future__ import annotations

import multiprocessing
import os
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.contenders import HEADS, Problem, as_fused, step_of
from benchmarks.counter import Cost, count
from benchmarks.report import OURS, table
from fairseq_ext.functional._engine import backends

_on_meta = partial(Problem, dtype=torch.float16, device="meta")
USUAL, ODD, LARGE = (
    _on_meta(4096, 1024, 32768),
    _on_meta(4096, 1024, 50265),
    _on_meta(8192, 2304, 256000),
)


def cost_of(head: str, problem: Problem, backend: str | None) -> Cost:
    """With no `backend`, that of the unfused form."""
    unfused, fused, inputs = HEADS[head]
    loss = unfused if backend is None else partial(fused, backend=backend)
    return count(lambda: step_of(loss, inputs(problem)))


def deferred_cost(problem: Problem) -> Cost:
    """Stock's cross-entropy on deferred logits, which choose their back end as on a GPU."""
    stock, _, inputs = HEADS["cross-entropy"]
    with patch.multiple(backends, _KERNEL_DEVICE="meta", kernels_agree=lambda *_: True):
        return count(lambda: step_of(as_fused(stock), inputs(problem)))


def _rows(head: str, problem: Problem) -> list[list[str]]:
    logits, unfused = problem.tokens * problem.vocab, cost_of(head, problem, None)
    costs = {
        "stock" if head == "cross-entropy" else "plain formula": unfused,
        f"{OURS}, PyTorch": cost_of(head, problem, "torch"),
        f"{OURS}, Triton": cost_of(head, problem, "triton"),
    }
    if head == "cross-entropy":
        costs["stock's code, deferred"] = deferred_cost(problem)
    return [
        [
            f"{head}, {name}",
            f"{cost.multiply_adds / (logits * problem.dim):.3g}",
            f"{cost.bytes / logits:.1f}",
            str(cost.launches),
            str(cost.host_waits),
            f"{cost.peak_bytes / 2**20:,.0f}",
            f"{unfused.modelled_seconds / cost.modelled_seconds:.2f}",
        ]
        for name, cost in costs.items()
    ]


def _tables() -> str:
    header = ["Products", "Bytes per logit", "Launches", "Host waits", "Extra MB", "Modelled speed"]
    sizes = {USUAL: list(HEADS), ODD: ["cross-entropy"], LARGE: ["cross-entropy", "R3F"]}
    return "\n\n".join(
        table([str(problem), *header], [row for head in heads for row in _rows(head, problem)])
        for problem, heads in sizes.items()
    )


def tables() -> str:
    with (
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(_tables)

"""The heads' counted costs in fp16, and their speed by a model of an H100. None is a timing."""

from __future__ import annotations

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import torch

from benchmarks import ctc
from benchmarks.contenders import HEADS, Problem, as_fused, step_of
from benchmarks.counter import Cost, Launch, count
from benchmarks.instructions import A100, H100
from benchmarks.report import OURS, table
from fairseq_ext.functional import Terms, linear_objective, siglip_loss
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


def ctc_costs(classes: int = 10000) -> dict[str, Cost]:
    def cost(name: str, backend: str = "auto") -> Cost:
        return count(lambda: ctc.steps(classes, ctc.USUAL, "meta", torch.half, backend)[name])

    return {
        "stock": cost("stock fairseq"),
        f"{OURS}, PyTorch": cost(OURS, "torch"),
        f"{OURS}, Triton": cost(OURS, "triton"),
    }


def _head_costs(head: str, problem: Problem) -> dict[str, Cost]:
    costs = {
        "stock" if head == "cross-entropy" else "plain formula": cost_of(head, problem, None),
        f"{OURS}, PyTorch": cost_of(head, problem, "torch"),
        f"{OURS}, Triton": cost_of(head, problem, "triton"),
    }
    if head == "cross-entropy":
        costs["stock's code, deferred"] = deferred_cost(problem)
    return costs


def _table(problem: Problem, heads: Mapping[str, Mapping[str, Cost]]) -> str:
    """Each head's first cost is that of its unfused form."""
    header = ["Products", "Bytes per logit", "Launches", "Host waits", "Extra MB", "Modelled speed"]
    logits = problem.tokens * problem.vocab
    rows = [
        [
            f"{head}, {name}",
            f"{cost.multiply_adds / (logits * problem.dim):.3g}",
            f"{cost.bytes / logits:.1f}",
            str(cost.launches),
            str(cost.host_waits),
            f"{cost.peak_bytes / 2**20:,.0f}",
            f"{next(iter(costs.values())).modelled_seconds / cost.modelled_seconds:.2f}",
        ]
        for head, costs in heads.items()
        for name, cost in costs.items()
    ]
    return table([str(problem), *header], rows)


def _costs() -> str:
    sizes = {USUAL: list(HEADS), ODD: ["cross-entropy"], LARGE: ["cross-entropy", "R3F"]}
    tables = [_table(x, {head: _head_costs(head, x) for head in sizes[x]}) for x in sizes]
    utterances, frames, dim, _ = ctc.USUAL
    tables.append(_table(_on_meta(utterances * frames, dim, 10000), {"CTC": ctc_costs()}))
    return "\n\n".join(tables)


def launches_of(views: int, teachers: int, terms: Terms, dtype: torch.dtype) -> list[Launch]:
    def loss(*inputs: torch.Tensor) -> torch.Tensor:
        *own, hidden, theirs, weight, target = inputs
        frozen = [(hidden, theirs, None)] * teachers
        return linear_objective(
            own, weight, target, terms=terms, teachers=frozen, backend="triton"
        ).loss

    problem = Problem(64, 8, USUAL.vocab, dtype=dtype, device="meta")
    return count(lambda: step_of(loss, problem.teacher_inputs(views))).kernels


def _siglip_launches(dtype: torch.dtype) -> list[Launch]:
    def loss(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return siglip_loss(a, b, logit_scale=10.0, logit_bias=-10.0, backend="triton").loss

    problem = Problem(8192, 8, 8, dtype=dtype, device="meta")
    return count(lambda: step_of(loss, problem.inputs(views=2)[:2])).kernels


def mixes(dtype: torch.dtype = torch.float16) -> Iterator[tuple[str, list[Launch]]]:
    """What each built-in mix of terms launches."""
    views = {"one view": (1, 1), "R3F": (2, 1), "R-Drop": (2, 2)}
    taught = [(0, "forward", 1), *itertools.product([1], ("forward", "reverse", "jsd"), (1, 2))]
    for name, (count_of_views, scored) in views.items():
        for teachers, divergence, temperature in [*taught, (2, "forward", 2)]:
            terms = Terms(
                scored_views=scored,
                kl_weight=count_of_views - 1,
                teacher_weight=0.5 * bool(teachers),
                temperature=temperature,
                divergence=divergence,
            )
            label = f", {divergence} at T {temperature}" * bool(teachers)
            label += ", two teachers" * (teachers == 2)
            yield name + label, launches_of(count_of_views, teachers, terms, dtype)
    yield "SigLIP", _siglip_launches(dtype)


def _kernels() -> str:
    def cell(launch: Launch) -> str:
        headrooms = " / ".join(f"{launch.headroom(gpu):.2f}" for gpu in (H100, A100))
        return f"{launch.loop(H100).instructions:.1f}: {headrooms}"

    rows = []
    for name, launches in mixes():
        first, *between, last = map(cell, {x.name: x for x in launches}.values())
        rows.append([name, first, "".join(between), last])
    return table(["Mix", "The softmax", "The divergences", "The gradient"], rows)


def interpreted(make: Callable[[], str]) -> str:
    with (
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(make).result()


def tables() -> str:
    return interpreted(_costs)


def kernels() -> str:
    return interpreted(_kernels)

"""The heads' counted costs in fp16, and their speed by a model of an H100. None is a timing."""

from __future__ import annotations

import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import torch

from benchmarks import ctc
from benchmarks.contenders import HEADS, Problem, as_fused, step_of
from benchmarks.counter import Cost, Launch, count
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


def ctc_costs(classes: int = 10000) -> list[Cost]:
    """Stock's, and ours."""

    def cost(name: str) -> Cost:
        return count(lambda: ctc.steps(classes, ctc.USUAL, "meta", torch.half, "triton")[name])

    return [cost("stock fairseq"), cost(OURS)]


def _row(name: str, logits: int, unfused: Cost, ours: Cost) -> list[str]:
    return [
        name,
        " → ".join(f"{x.bytes / logits:.1f}" for x in (unfused, ours)),
        " → ".join(f"{x.peak_bytes / 2**20:,.0f}" for x in (unfused, ours)),
        f"{unfused.modelled_seconds / ours.modelled_seconds:.2f}",
    ]


def _costs() -> str:
    logits = USUAL.tokens * USUAL.vocab
    heads = ("cross-entropy", "R3F", "distillation")
    costs = {head: (cost_of(head, USUAL, None), cost_of(head, USUAL, "triton")) for head in heads}
    costs["stock's cross-entropy, deferred"] = costs["cross-entropy"][0], deferred_cost(USUAL)
    rows = [_row(name, logits, *pair) for name, pair in costs.items()]
    utterances, frames, *_ = ctc.USUAL
    rows.append(_row("CTC", utterances * frames * 10000, *ctc_costs(10000)))
    return table(["Loss", "Bytes per logit", "Extra MB", "Modelled speed"], rows)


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


def interpreted(make: Callable[[], str]) -> str:
    with (
        patch.dict(os.environ, TRITON_INTERPRET="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(make).result()


def tables() -> str:
    return interpreted(_costs)

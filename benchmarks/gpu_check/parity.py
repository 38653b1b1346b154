"""The fused heads' losses and gradients in half precision, against fp32."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders, ctc
from benchmarks.contenders import HEADS, Loss, Problem, step_of
from benchmarks.gpu_check.report import Report
from benchmarks.report import table
from fairseq_ext.functional._self_check import ALLOWANCE

_LOSS_SCALE = 16


def _errors(got: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    return [float((x - y).abs().max() / y.abs().max()) for x, y in zip(got, exact, strict=True)]


def _results(loss: Loss, inputs: Sequence[Tensor]) -> list[Tensor]:
    value = loss(*inputs).sum()
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [value.detach(), *torch.autograd.grad(value * _LOSS_SCALE, leaves)]


def _row(report: Report, head: str, problem: Problem) -> list[str]:
    plain, fused, make_inputs = HEADS[head]
    tiled: dict[str, Any] = {"tile_rows": problem.tokens // 3}
    ways = [{}, tiled, {**tiled, "reduction": "none"}]
    inputs = make_inputs(problem)
    wide = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs[:-1]]
    exact = _results(plain, [*wide, inputs[-1]])
    theirs = _errors(_results(plain, inputs), exact)
    cells = [f"{head}, {problem.precision}", f"{max(theirs):.1e}"]
    for backend in ("torch", "triton"):
        runs = [
            _errors(_results(partial(fused, backend=backend, **way), inputs), exact) for way in ways
        ]
        right = all(
            ours <= allowed + ALLOWANCE[problem.dtype]
            for run in runs
            for ours, allowed in zip(run, theirs, strict=True)
        )
        cells.append(f"{max(map(max, runs)):.1e} {report.verdict(f'{cells[0]}, {backend}', right)}")
    return cells


def heads(report: Report, problem: Problem, dtypes: Sequence[torch.dtype]) -> None:
    """By each of the engine's ways to the gradients."""
    report.write(f"### Largest relative error, at {problem.size}")
    rows = []
    for head, dtype in itertools.product(HEADS, dtypes):
        own = replace(problem, dtype=dtype)
        with report.attempt(f"{head}, {own.precision}"):
            rows.append(_row(report, head, own))
    report.write(table(["Head", "Unfused", "PyTorch back end", "Triton"], rows))


def large_offsets(report: Report, problem: Problem) -> None:
    """The last rows of one very tall tile, which on a GPU lie past 2³¹ logits."""
    name = f"One tile of {problem.tokens * problem.vocab:,} logits"
    fused = partial(contenders.fused_cross_entropy, backend="triton", tile_rows=problem.tokens)
    # A small GPU has no room for it.
    with report.attempt(name, required=False):
        hidden, weight, target = problem.inputs()
        got = step_of(fused, [hidden, weight, target])()[0][-4:]
        last = [hidden[-4:].detach().requires_grad_(), weight, target[-4:]]
        want = step_of(contenders.stock_cross_entropy, last)()[0]
        report.write(f"{name}: {report.verdict(name, _errors([got], [want])[0] <= 0.02)}")


def tiled_ctc(report: Report, classes: int, sizes: tuple[int, ...], device: str) -> None:
    with report.attempt("CTC"):
        exact = ctc.steps(classes, sizes, device)["stock fairseq"]()
        steps = ctc.steps(classes, sizes, device, torch.float16, "triton")
        theirs, ours = (max(_errors(step(), exact)) for step in steps.values())
        # torch's fp32 alignment is itself off by about a thousandth over hundreds of frames.
        verdict = report.verdict("CTC", ours <= theirs + 5 * ALLOWANCE[torch.float16])
        report.write(f"CTC's largest error: {ours:.1e} {verdict}; stock's {theirs:.1e}")

"""The optimiser's step on the CPU, beside stock's."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.harness import Step, compare_both_ways
from benchmarks.recipes import RECIPES
from benchmarks.report import OURS, ratio_table
from benchmarks.updates import Updates


def _step(optimizer: str, fp16: bool) -> Step:
    """All that the trainer asks of its optimiser in one update."""
    flags = RECIPES["IWSLT"]._replace(sentences=1, length=4).flags(False, optimizer)
    updates = Updates(flags if fp16 else flags.replace(" --fp16 ", " "), "--cpu")
    updates()
    wrapper, parameters = updates.trainer.optimizer, updates.trainer.model.parameters()
    gradients = {x: x.grad.normal_() for x in parameters if x.grad is not None}

    def step() -> None:
        wrapper.zero_grad()
        wrapper.backward(torch.zeros((), requires_grad=True))
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        wrapper.multiply_grads(0.5)
        wrapper.clip_grad_norm(1.0)
        wrapper.step()

    return step


def _steps(fp16: bool) -> dict[str, Step]:
    return {OURS: _step("fused_adam", fp16), "stock fairseq": _step("adam", fp16)}


def step() -> str:
    return "\n\n".join(
        ratio_table(compare_both_ways(partial(_steps, fp16), 10), "Milliseconds").replace(
            "Contender", title
        )
        for title, fp16 in (("fp32", False), ("`--fp16`", True))
    )

"""The loss heads on the CPU, beside their peers and their bare matrix products."""

from __future__ import annotations

import torch

from benchmarks import contenders
from benchmarks.contenders import Problem, bare_products, step_of
from benchmarks.harness import Step, compare_both_ways
from benchmarks.report import OURS, ratio_table


def _cross_entropy() -> dict[str, Step]:
    inputs = Problem().inputs()
    return {
        "bare products": bare_products(inputs),
        OURS: step_of(contenders.fused_cross_entropy, inputs),
        "stock fairseq": step_of(contenders.stock_cross_entropy, inputs),
        "F.linear_cross_entropy": step_of(contenders.torch_linear_cross_entropy, inputs),
        "torch.compile": step_of(torch.compile(contenders.torch_cross_entropy), inputs),
    }


def _r3f() -> dict[str, Step]:
    inputs = Problem(vocab=10240).inputs(views=2)
    return {
        "bare products": bare_products(inputs, views=2),
        OURS: step_of(contenders.fused_two_view, inputs),
        "plain formula": step_of(contenders.plain_two_view, inputs),
    }


def cross_entropy() -> str:
    return ratio_table(compare_both_ways(_cross_entropy)).replace("Contender", "Cross-entropy")


def r3f() -> str:
    return ratio_table(compare_both_ways(_r3f)).replace("Contender", "R3F")

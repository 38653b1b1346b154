"""The CTC head beside stock's, by the size of the vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.allocators import both_ways
from benchmarks.harness import Result, compare
from benchmarks.report import OURS, table
from fairseq_ext.functional import linear_ctc_loss

USUAL = (16, 500, 512, 40)
"""Utterances, frames, D and labels."""


def steps(
    classes: int,
    sizes: tuple[int, ...] = USUAL,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    backend: str = "auto",
) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """Each gives the gradients, of inputs that are the same in every dtype."""
    (utterances, frames, dim, labels), generator = sizes, torch.Generator().manual_seed(0)
    shapes = ((utterances, frames, dim), (classes, dim), (classes,))
    drawn = (torch.randn(shape, generator=generator).div(4).bfloat16() for shape in shapes)
    hidden, weight, bias = tensors = [x.to(device, dtype).requires_grad_() for x in drawn]
    target = torch.randint(1, classes, (utterances, labels), generator=generator)
    lengths = torch.full((utterances,), frames), torch.full((utterances,), labels)
    on_device = target.to(device)
    time_first = hidden.detach().transpose(0, 1).contiguous().requires_grad_()

    def stock() -> Sequence[Tensor]:
        log_probs = F.linear(time_first, weight, bias).float().log_softmax(-1)
        loss = F.ctc_loss(log_probs, on_device, *lengths, reduction="sum")
        del log_probs
        first, *others = torch.autograd.grad(loss, [time_first, weight, bias])
        return first.transpose(0, 1), *others

    def ours() -> Sequence[Tensor]:
        how: Any = {"bias": bias, "reduction": "sum", "backend": backend}
        loss = linear_ctc_loss(hidden, weight, target, *lengths, **how).loss
        return torch.autograd.grad(loss, tensors)

    return {"stock fairseq": stock, OURS: ours}


def _by_classes() -> dict[int, list[Result]]:
    return {n: list(compare(steps(n)).values()) for n in (32, 500, 1000, 10000)}


def head() -> str:
    both, rows = both_ways(_by_classes), []
    for classes, (stock, ours) in both[0].items():
        speeds = (f"{x[classes][0].seconds / x[classes][1].seconds:.2f}" for x in both)
        rows.append([f"{classes:,}", f"{stock.megabytes:,.0f} → {ours.megabytes:,.0f}", *speeds])
    return table(["Classes", "Extra MB", "Speed", "Speed, kept"], rows)

"""The CTC head beside stock's, by the size of the vocabulary."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.harness import Step, compare
from benchmarks.report import table
from fairseq_ext.functional import linear_ctc_loss

UTTERANCES, FRAMES, DIM, LABELS = 16, 500, 512, 40


def _steps(classes: int) -> dict[str, Step]:
    shapes = ((UTTERANCES, FRAMES, DIM), (classes, DIM), (classes,))
    hidden, weight, bias = tensors = [(torch.randn(x) / 4).requires_grad_() for x in shapes]
    batch = (
        torch.randint(1, classes, (UTTERANCES, LABELS)),
        torch.full((UTTERANCES,), FRAMES),
        torch.full((UTTERANCES,), LABELS),
    )
    time_first = hidden.detach().transpose(0, 1).contiguous().requires_grad_()

    def stock() -> object:
        log_probs = F.linear(time_first, weight, bias).float().log_softmax(-1)
        loss = F.ctc_loss(log_probs, *batch, reduction="sum")
        del log_probs
        return torch.autograd.grad(loss, [time_first, weight, bias])

    def ours() -> object:
        loss = linear_ctc_loss(hidden, weight, *batch, bias=bias, reduction="sum").loss
        return torch.autograd.grad(loss, tensors)

    return {"stock": stock, "ours": ours}


def head() -> str:
    rows = []
    for classes in (32, 500, 1000, 2000, 10000):
        stock, ours = compare(_steps(classes)).values()
        rows.append(
            [
                f"{classes:,}",
                *(f"{1000 * x.seconds:.0f}" for x in (stock, ours)),
                f"{stock.seconds / ours.seconds:.2f}",
                *(f"{x.megabytes:,.0f}" for x in (stock, ours)),
                f"{ours.megabytes / stock.megabytes:.2f}",
            ]
        )
    header = ["V", "Stock, ms", "Tiled, ms", "Speed-up", "Stock, MB", "Tiled, MB", "Share"]
    return table(header, rows)

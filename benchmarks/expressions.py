"""R3F and R-Drop as their authors write them, on plain logits and on deferred ones."""

from __future__ import annotations

import importlib
from argparse import Namespace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders import SMOOTHING, Loss, Problem
from benchmarks.harness import Step
from fairseq_ext.functional import deferring
from fairseq_ext.functional._engine import blocks

_CPU = Problem(2048, 512, 16384)
_PAD = 1


def _foreign() -> Any:
    from fairseq.utils import import_user_module

    import_user_module(Namespace(user_dir=str(Path(__file__).parent / "foreign")))
    return importlib.import_module("foreign")


def _smoothed(logits: Tensor, target: Tensor) -> Tensor:
    log_probs = F.log_softmax(logits, -1, dtype=torch.float32)
    return _foreign().stock.label_smoothed_nll_loss(log_probs, target, SMOOTHING, _PAD)[0]


def _r3f(clean: Tensor, noised: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    loss = _smoothed(logits := F.linear(clean, weight), target)
    return loss + len(target) * _foreign().symmetric_kl(F.linear(noised, weight), logits)


def _rdrop(first: Tensor, second: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(torch.cat([first, second]), weight)
    loss = _smoothed(logits, torch.cat([target, target]))
    return loss + 5 * _foreign().masked_kl(logits, target[:, None] == _PAD)


FORMULAS = {"R3F": _r3f, "R-Drop": _rdrop}


def _fused(loss: Loss, *inputs: Tensor) -> Tensor:
    """As `fused_<name>` runs a criterion."""
    from fairseq_ext.criterions._stock_loss import three_products

    with three_products(), deferring(lambda shape: shape == inputs[-2].shape):
        return loss(*inputs)


def _inputs(problem: Problem) -> list[Tensor]:
    """A tenth of the positions are padding."""
    *leaves, target = problem.inputs(views=2)
    return [
        *leaves,
        target.masked_fill(torch.arange(len(target)).to(target.device) % 10 == 0, _PAD),
    ]


def _compiled(step: Step, device: str) -> Step:
    return patch.object(blocks, "_COMPILED_DEVICE", device)(step)

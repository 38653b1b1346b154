"""The contrastive loss alone, and the retrieval example."""

from __future__ import annotations

import multiprocessing
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders import step_of
from benchmarks.harness import Step, compare_both_ways, measure, resident_megabytes
from benchmarks.report import OURS, ratio_table, table
from benchmarks.training import WORK
from examples.contrastive.run import train_and_test
from examples.translation.corpus import read_corpus
from fairseq_ext.functional import contrastive_loss


def _plain(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    target = torch.arange(len(a))
    return (F.cross_entropy(scale * a @ b.T, target) + F.cross_entropy(scale * b @ a.T, target)) / 2


def _fused(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return contrastive_loss(a, b, logit_scale=scale).loss


def _contender(fused: bool, batch: int) -> Step:
    torch.manual_seed(0)
    inputs = [*(F.normalize(torch.randn(batch, 256)) for _ in "ab"), torch.tensor(1 / 0.07)]
    return step_of(_fused if fused else _plain, [tensor.requires_grad_() for tensor in inputs])


def _contenders() -> dict[str, Step]:
    return {OURS: _contender(True, 12288), "plain formula": _contender(False, 12288)}


def loss() -> str:
    return ratio_table(compare_both_ways(_contenders, rounds=1))


def _large_step() -> list[str]:
    extra = measure(_contender(True, 65536)).megabytes
    return [f"{extra:.0f}", f"{resident_megabytes('VmHWM'):.0f}"]


def large_batch() -> str:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return table(["Extra MB", "Peak MB of the whole process"], [pool.apply(_large_step)])


def retrieval(multi30k: Path) -> str:
    started = time.monotonic()
    recalls = train_and_test(read_corpus(multi30k, "de", "en"), WORK / "retrieval")
    row = [*(f"{recall:.1f}%" for recall in recalls), f"{time.monotonic() - started:.0f}"]
    return table(["German to English", "English to German", "Seconds in all"], [row])

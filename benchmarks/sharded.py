"""Memory per rank of the vocabulary-parallel head."""

from __future__ import annotations

import tempfile
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.harness import measure
from benchmarks.report import table
from fairseq_ext.functional import VocabShard

VOCAB = 131072


def _rank(rank: int, ranks: int, rendezvous: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    width = VOCAB // ranks
    shard = VocabShard(rank * width, (rank + 1) * width, VOCAB)
    loss = partial(contenders.fused_cross_entropy, shard=shard)
    step = contenders.step_of(loss, contenders.Problem(256, vocab=width).inputs())
    step()
    results.put(measure(step).megabytes)
    dist.destroy_process_group()


def memory() -> str:
    peaks = []
    for ranks in (1, 2):
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (ranks, f"{folder}/store", results), nprocs=ranks)
        peaks.append(max(results.get() for _ in range(ranks)))
    rows = [[ranks, f"{peak:.0f}", f"{peak / peaks[0]:.2f}"] for ranks, peak in enumerate(peaks, 1)]
    return table(["Ranks", "Extra MB per rank", "× one rank"], rows)

"""Are whole updates and the fused heads right and fast on this GPU? Writes Markdown tables.

It needs torch, numpy and Triton. Updates and training also need fairseq, or `make offline-bundle`.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import ctc
from benchmarks.contenders import HEADS, Problem
from benchmarks.gpu_check import parity, timing, training, updates
from benchmarks.gpu_check.report import Report
from benchmarks.peers import installed_peers
from fairseq_ext.functional import triton_obstacle

# Nine minutes, less Python's start and the time to name what was not reached.
_SECONDS = 510


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of the second, large problem")
    parser.add_argument("--dim", type=int, default=2304)
    parser.add_argument("--vocab", type=int, default=256000)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="a folder")
    parser.add_argument("--no-updates", action="store_true", help="time no whole updates")
    parser.add_argument("--no-training", action="store_true", help="run no fairseq-train")
    parser.add_argument("--no-peers", action="store_true", help="measure only ours and stock")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the CPU, with TRITON_INTERPRET=1"
    )
    return parser.parse_args(words)


def main(words: Sequence[str] | None = None) -> None:
    args, started = _parse(words), time.monotonic()
    device = "cpu" if args.rehearse else "cuda"
    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit("gpu-check cannot run: torch sees no CUDA device")
    if obstacle := triton_obstacle(device):
        raise SystemExit(f"gpu-check cannot run: {obstacle}")
    if args.rehearse:
        sizes = [(6, 16, 37), (8, 16, 37), (8, 16, 40), (8, 16, 48)]
    else:
        sizes = [(2048, 1024, 50265), (8500, 32, 256000), (4096, 1024, 32768)]
        sizes.append((args.tokens, args.dim, args.vocab))
    odd, tall, usual, large = (Problem(*size, dtype=torch.half, device=device) for size in sizes)
    classes, frames = (37, (2, 9, 16, 3)) if args.rehearse else (10000, ctc.USUAL)
    # Before Ampere a GPU has no bf16.
    has_bf16 = args.rehearse or torch.cuda.get_device_capability()[0] >= 8
    dtypes = [torch.float16, torch.bfloat16][: 1 + has_bf16]

    report, triton = Report(args.output, _SECONDS), importlib.import_module("triton")
    hardware = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    report.write(f"## {hardware}, torch {torch.__version__}, Triton {triton.__version__}")
    cleanup = ExitStack()
    needs_fairseq = not (args.no_updates and args.no_training)
    scratch = cleanup.enter_context(training.folder_with_fairseq(report)) if needs_fairseq else None
    if scratch and not args.no_updates:
        updates.of_recipes(report, scratch, device)
    parity.heads(report, odd, dtypes)
    parity.large_offsets(report, tall)
    parity.tiled_ctc(report, classes, frames, device)

    race = timing.Race(report, device, rounds=1 if args.rehearse else 10)
    for head in HEADS:
        race.head(head, usual)
    others = [
        large,
        replace(odd, tokens=usual.tokens),
        *(replace(usual, dtype=x) for x in dtypes[1:]),
    ]
    for problem in others:
        race.head("cross-entropy", problem)
    race.run(f"CTC, V {classes}, fp16", ctc.steps(classes, frames, device, torch.float16))
    shapes = timing.LAUNCH_SHAPES[: 1 if args.rehearse else None]
    for head in ("cross-entropy", "R3F"):
        race.launch_shapes(head, usual, shapes)
    for problem in (usual, large):
        race.tile_sizes("cross-entropy", problem)

    if scratch and not args.no_training:
        scale = training.REHEARSAL if args.rehearse else training.FULL
        training.beside_stock(report, scratch, scale)
    cleanup.close()
    # Last, since they compile and tune for as long as they like.
    if not args.no_peers:
        peers, absent = installed_peers()
        report.write(*[f"Not installed: {'; '.join(absent)}."] * bool(absent))
        for problem, dtype in itertools.product((usual, large), dtypes):
            race.peers(replace(problem, dtype=dtype), peers)
    report.write(f"The check took {time.monotonic() - started:.0f} s.")
    if report.failures:
        raise SystemExit(
            f"Failed: {'; '.join(report.failures)}. See {report.page}. If only Triton's errors "
            "are too large, train with --loss-backend torch."
        )


if __name__ == "__main__":
    main()

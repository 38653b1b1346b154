"""Are the fused heads right and fast on this GPU? Prints Markdown tables to paste into a report.

It needs torch, numpy and Triton. fairseq and the other fused heads are measured if installed.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import logging
import signal
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders, ctc
from benchmarks.contenders import HEADS, Loss, Problem, step_of
from benchmarks.harness import Step, compare
from benchmarks.peers import installed_peers
from benchmarks.report import OURS, ratio_table, table
from benchmarks.updates import Updates
from fairseq_ext.functional import triton_obstacle
from fairseq_ext.functional._self_check import ALLOWANCE

HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# Peers compile and tune at their first step. These limits keep the whole check within 8 minutes.
_SECONDS_PER_PEER, _SECONDS_FOR_ALL_PEERS = 60, 240
_LOSS_SCALE = 16


def _errors(loss: Loss, inputs: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    pairs = zip(_results(loss, inputs), exact, strict=True)
    return [float((got - want).abs().max() / want.abs().max()) for got, want in pairs]


def _results(loss: Loss, inputs: Sequence[Tensor]) -> list[Tensor]:
    value = loss(*inputs).sum()
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [value.detach(), *torch.autograd.grad(value * _LOSS_SCALE, leaves)]


def parity(problem: Problem, dtypes: Sequence[torch.dtype]) -> bool:
    """The loss and every gradient, by each of the engine's ways to them, against fp32."""
    tile_rows = problem.tokens // 3
    tiled: dict[str, Any] = {"tile_rows": tile_rows}
    ways = [{}, tiled, {**tiled, "reduction": "none"}]
    rows, passed = [], True
    for (name, (plain, fused, make_inputs)), dtype in itertools.product(HEADS.items(), dtypes):
        inputs = make_inputs(replace(problem, dtype=dtype))
        wide = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs[:-1]]
        exact = _results(plain, [*wide, inputs[-1]])
        theirs = _errors(plain, inputs, exact)
        cells = [f"{name}, {HALVES[dtype]}", f"{max(theirs):.1e}"]
        for backend in ("torch", "triton"):
            runs = [_errors(partial(fused, backend=backend, **way), inputs, exact) for way in ways]
            right = all(
                ours <= allowed + ALLOWANCE[dtype]
                for run in runs
                for ours, allowed in zip(run, theirs, strict=True)
            )
            cells.append(f"{max(map(max, runs)):.1e} {'ok' if right else 'FAIL'}")
            passed &= right
        rows.append(cells)
    print(f"\n### Largest relative error, at {problem.size}\n")
    print(table(["Head", "Unfused", "PyTorch back end", "Triton"], rows), flush=True)
    return passed


def large_offsets(problem: Problem) -> bool:
    """The last rows of one very tall tile, which on a GPU lie past 2³¹ logits."""
    hidden, weight, target = problem.inputs()
    fused = partial(contenders.fused_cross_entropy, backend="triton", tile_rows=problem.tokens)
    try:
        got = step_of(fused, [hidden, weight, target])()[0][-4:]
    except torch.cuda.OutOfMemoryError:
        print("\nOffsets past 32 bits: not checked, for lack of memory")
        return True
    last = [hidden[-4:].detach().requires_grad_(), weight, target[-4:]]
    want = step_of(contenders.stock_cross_entropy, last)()[0]
    right = bool((got - want).abs().max() <= 0.02 * want.abs().max())
    print(f"\nOne tile of {problem.tokens * problem.vocab:,} logits: {'ok' if right else 'FAIL'}")
    return right


class _TooSlow(BaseException):
    """Not an `Exception`, which a compiler would catch."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TooSlow("still compiling or tuning; a second run starts from its cache")

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


class Race:
    """Times contenders in turns, and leaves out, with the reason, any that cannot run."""

    def __init__(self, device: str, rounds: int) -> None:
        self._device, self._rounds = device, rounds
        self._seconds_left: float = _SECONDS_FOR_ALL_PEERS

    def run(self, title: str, steps: Mapping[str, Step], peers: Mapping[str, Step]) -> None:
        print(f"\n### {title}\n", flush=True)
        ready, notes = {}, []
        for name, step in {**steps, **peers}.items():
            started = time.monotonic()
            limit = min(_SECONDS_PER_PEER, self._seconds_left) if name in peers else 3600
            try:
                with _time_limit(limit):
                    step()
                ready[name] = step
            except (Exception, _TooSlow) as error:  # a peer may raise anything
                reason = str(error).strip().partition("\n")[0][:120]
                notes.append(f"- {name}: {type(error).__name__}: {reason}")
            self._seconds_left -= (name in peers) * (time.monotonic() - started)
            torch.cuda.empty_cache()
        if OURS in ready:
            print(ratio_table([compare(ready, self._rounds, self._device)], "Milliseconds"))
        print("", *notes, sep="\n", flush=True)


def time_head(race: Race, name: str, problem: Problem, peers: Mapping[str, Loss]) -> None:
    plain, fused, make_inputs = HEADS[name]
    inputs = make_inputs(problem)
    steps = {
        OURS: step_of(fused, inputs),
        f"{OURS}, PyTorch back end": step_of(partial(fused, backend="torch"), inputs),
        "stock" if name == "cross-entropy" else "plain formula": step_of(plain, inputs),
    }
    race.run(f"{name}, {problem}", steps, {k: step_of(x, inputs) for k, x in peers.items()})


def time_updates(race: Race, model: str) -> None:
    logging.disable(logging.INFO)
    for category in (FutureWarning, UserWarning):
        warnings.simplefilter("ignore", category)
    try:
        importlib.import_module("fairseq.trainer")
    except Exception as error:  # a broken fairseq can raise anything
        print(f"\nWhole updates are left out: fairseq does not import ({error})")
        return
    # A low loss scale, because an update that overflows skips the optimiser.
    flags = f"--task dummy_mt {model} --share-all-embeddings --fp16 --fp16-init-scale 1"
    criterions = {
        OURS: "fused_label_smoothed_cross_entropy",
        "stock": "label_smoothed_cross_entropy",
        f"{OURS}, R3F": "label_smoothed_cross_entropy_r3f",
    }
    steps = {
        name: Updates(flags, "--label-smoothing 0.1 --criterion", criterion)
        for name, criterion in criterions.items()
    }
    race.run(f"Whole updates of fairseq's trainer: `{flags}`", steps, {})


def check_ctc(race: Race, classes: int, sizes: tuple[int, ...], device: str) -> bool:
    """In fp16: the gradients against fp32, and then the time."""
    exact = ctc.steps(classes, sizes, device)["stock fairseq"]()
    steps = ctc.steps(classes, sizes, device, torch.float16)
    theirs, ours = (
        max(float((x - y).abs().max() / y.abs().max()) for x, y in zip(step(), exact, strict=True))
        for step in steps.values()
    )
    # torch's fp32 alignment is itself off by about a thousandth over hundreds of frames.
    right = ours <= theirs + 5 * ALLOWANCE[torch.float16]
    print(f"\nCTC's largest error: {ours:.1e} {'ok' if right else 'FAIL'}; stock's {theirs:.1e}")
    race.run(f"CTC, V {classes}, fp16", steps, {})
    return right


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of the second, large problem")
    parser.add_argument("--dim", type=int, default=2304)
    parser.add_argument("--vocab", type=int, default=256000)
    parser.add_argument("--no-peers", action="store_true", help="measure only ours and stock")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the CPU, with TRITON_INTERPRET=1"
    )
    args = parser.parse_args(words)
    device = "cpu" if args.rehearse else "cuda"
    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit("gpu-check cannot run: torch sees no CUDA device")
    if obstacle := triton_obstacle(device):
        raise SystemExit(f"gpu-check cannot run: {obstacle}")
    if args.rehearse:
        sizes = [(6, 16, 37), (8, 16, 37), (8, 16, 40), (8, 16, 48)]
        model = (
            "--arch transformer_tiny --dict-size 37 --src-len 4 --tgt-len 4 --batch-size 8 --cpu"
        )
    else:
        sizes = [(2048, 1024, 50265), (8500, 32, 256000), (4096, 1024, 32768)]
        sizes.append((args.tokens, args.dim, args.vocab))
        model = "--arch transformer --dict-size 32764 --src-len 32 --tgt-len 32 --batch-size 128"
    odd, tall, usual, large = (Problem(*size, dtype=torch.half, device=device) for size in sizes)
    # Before Ampere a GPU has no bf16.
    dtypes = list(HALVES)[: 2 if args.rehearse or torch.cuda.get_device_capability()[0] >= 8 else 1]

    started, triton = time.monotonic(), importlib.import_module("triton")
    hardware = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    print(f"## {hardware}, torch {torch.__version__}, Triton {triton.__version__}")
    if not parity(odd, dtypes) & large_offsets(tall):
        raise SystemExit("parity failed: train with --loss-backend torch if that column is right")
    peers, absent = ({}, []) if args.no_peers else installed_peers()
    race = Race(device, rounds=1 if args.rehearse else 10)
    for problem, dtype in itertools.product((usual, large), dtypes):
        time_head(race, "cross-entropy", replace(problem, dtype=dtype), peers)
    for name, dtype in itertools.product(("R3F", "distillation"), dtypes):
        time_head(race, name, replace(usual, dtype=dtype), {})
    time_head(race, "cross-entropy", replace(odd, tokens=usual.tokens), {})
    if not check_ctc(race, *((37, (2, 9, 16, 3)) if args.rehearse else (10000, ctc.USUAL)), device):
        raise SystemExit("the tiled CTC failed: train with --criterion ctc")
    time_updates(race, model)
    print(f"Not installed: {'; '.join(absent)}." if absent else "")
    print(f"The check took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()

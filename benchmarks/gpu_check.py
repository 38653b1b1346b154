"""Parity and speed of both back ends on a GPU. Needs only torch and Triton."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
from functools import partial

import torch

from benchmarks import contenders
from benchmarks.contenders import SMOOTHING, Problem, step_of
from benchmarks.harness import Contender, Step, compare
from benchmarks.report import OURS, ratio_table
from fairseq_ext import functional
from fairseq_ext.functional._backends import triton_obstacle
from fairseq_ext.functional._self_check import ALLOWANCE, agrees_with_plain


def parity(device: str, tokens: int, vocabularies: tuple[int, ...]) -> bool:
    passed = True
    for vocab, dtype, backend in itertools.product(vocabularies, ALLOWANCE, ("torch", "triton")):
        right = agrees_with_plain(device, dtype, backend, tokens, vocab)
        print(f"{'ok  ' if right else 'FAIL'} {backend} {dtype} V={vocab}")
        passed &= right
    return passed


def large_offsets() -> bool:
    """One tile of more than 2³¹ logits."""
    inputs = Problem(8500, 32, 256000, dtype=torch.bfloat16, device="cuda").inputs()
    losses = [
        functional.linear_cross_entropy(
            *inputs, reduction="none", backend=backend, tile_rows=rows
        ).loss.detach()
        for backend, rows in (("torch", None), ("triton", 8500))
    ]
    right = torch.allclose(losses[0], losses[1], rtol=1e-2)
    print(f"{'ok  ' if right else 'FAIL'} 64-bit offsets")
    return right


def _liger(problem: Problem) -> Step:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(label_smoothing=SMOOTHING, reduction="sum")
    return step_of(lambda hidden, weight, target: loss(weight, hidden, target), problem.inputs())


def _cut_cross_entropy(problem: Problem) -> Step:
    from cut_cross_entropy import linear_cross_entropy

    return step_of(partial(linear_cross_entropy, reduction="sum"), problem.inputs())


def benchmark(problem: Problem) -> None:
    peers: dict[str, Contender] = {
        OURS: partial(contenders.fused_cross_entropy, problem, backend="torch"),
        f"{OURS}, Triton": partial(contenders.fused_cross_entropy, problem, backend="triton"),
        "torch.compile": partial(contenders.torch_cross_entropy, problem, compiled=True),
        "bare products": partial(contenders.bare_products, problem),
    }
    for name, package, contender in (
        ("Liger-Kernel", "liger_kernel", _liger),
        ("Cut Cross-Entropy, no smoothing", "cut_cross_entropy", _cut_cross_entropy),
    ):
        if importlib.util.find_spec(package):
            peers[name] = partial(contender, problem)
        else:
            print(f"{package} is not installed, so it is left out")
    print(f"\nCross-entropy, {problem}\n{ratio_table(compare(peers, 10, problem.device))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--dim", type=int, default=2304)
    parser.add_argument("--vocab", type=int, default=256000)
    args = parser.parse_args()
    if (
        obstacle := triton_obstacle("cuda")
        if torch.cuda.is_available()
        else "torch sees no CUDA device"
    ):
        raise SystemExit(f"gpu-check cannot run: {obstacle}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if not (parity("cuda", 300, (37, 4096, 50265)) & large_offsets()):
        raise SystemExit("parity failed")
    torch.cuda.empty_cache()
    benchmark(Problem(args.tokens, args.dim, args.vocab, dtype=torch.bfloat16, device="cuda"))


if __name__ == "__main__":
    main()

"""Parity and speed of both back ends on a GPU. Needs only torch and Triton."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders
from benchmarks.contenders import SMOOTHING, Problem, step_of
from benchmarks.harness import Contender, Step, compare
from benchmarks.report import OURS, ratio_table
from fairseq_ext import functional
from fairseq_ext.functional._backends import triton_obstacle

BACKENDS = ("torch", "triton")
# By how much our error may exceed the plain formula's in the same dtype, relative to the result.
ALLOWANCE = {torch.float32: 5e-4, torch.float16: 1e-3, torch.bfloat16: 1e-2}


def _plain(views: list[Tensor], weight: Tensor, target: Tensor) -> Tensor:
    wide = torch.promote_types(weight.dtype, torch.float32)
    a, *others = (F.linear(view, weight).to(wide).log_softmax(-1) for view in views)
    losses = F.cross_entropy(a, target, label_smoothing=SMOOTHING, reduction="none")
    for b in others:
        losses = losses + ((a.exp() - b.exp()) * (a - b)).sum(-1) * (target >= 0)
    return losses.sum()


def _fused(views: list[Tensor], weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    options["label_smoothing"] = SMOOTHING
    if len(views) == 1:
        return functional.linear_cross_entropy(views[0], weight, target, **options).loss.sum()
    return functional.linear_two_view_loss(
        views[0], views[1], weight, target, kl_weight=1, **options
    ).loss.sum()


def _results(loss: Any, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs[:-1]]
    value = loss(leaves[:-1], leaves[-1], inputs[-1])
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def parity(device: str, tokens: int, vocabularies: tuple[int, ...]) -> bool:
    passed = True
    for vocab, dtype, views in itertools.product(vocabularies, ALLOWANCE, (1, 2)):
        inputs = Problem(tokens, 32, vocab, 0.2, dtype, device).inputs(views)
        exact, naive = _results(_plain, inputs, torch.float64), _results(_plain, inputs, dtype)
        for backend, reduction in itertools.product(BACKENDS, ("sum", "none")):
            loss = partial(_fused, backend=backend, reduction=reduction, tile_rows=tokens // 2)
            right = all(
                (got - want).abs().max()
                <= (plain - want).abs().max() + ALLOWANCE[dtype] * want.abs().max()
                for got, want, plain in zip(
                    _results(loss, inputs, dtype), exact, naive, strict=True
                )
            )
            print(
                f"{'ok  ' if right else 'FAIL'} {backend} {dtype} V={vocab} views={views} {reduction}"
            )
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

"""The loss heads to compare. Each takes a `Problem`, and returns one forward and backward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Step
from fairseq_ext import functional

SMOOTHING = 0.1
PAD = -100


@dataclass(frozen=True)
class Problem:
    tokens: int = 4096
    dim: int = 512
    vocab: int = 32768
    padding: float = 0.0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def random(self, rows: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(rows, self.dim, dtype=self.dtype, device=self.device)
        return values.mul_(scale).requires_grad_()

    def inputs(self, views: int = 1) -> list[Tensor]:
        """The views, the weight and the target."""
        torch.manual_seed(0)
        target = torch.randint(self.vocab, (self.tokens,))
        target[torch.randperm(self.tokens)[: round(self.padding * self.tokens)]] = PAD
        hidden = [self.random(self.tokens) for _ in range(views)]
        return [*hidden, self.random(self.vocab, self.dim**-0.5), target.to(self.device)]


def step_of(loss: Callable[..., Tensor], inputs: list[Tensor]) -> Step:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(*inputs), leaves)


def bare_products(problem: Problem, views: int = 1, frozen: int = 0, rows: int = 0) -> Step:
    """Three products per view and one per frozen view, whole or `rows` tokens at a time."""
    hidden, weight, _ = (tensor.detach() for tensor in problem.inputs())
    rows = rows or problem.tokens
    logits = hidden.new_zeros(rows, problem.vocab)
    hidden_gradient, weight_gradient = torch.zeros_like(hidden[:rows]), torch.zeros_like(weight)

    def step() -> None:
        for tile in hidden.split(rows):
            for _ in range(views + frozen):
                torch.mm(tile, weight.T, out=logits)
            for _ in range(views):
                torch.mm(logits, weight, out=hidden_gradient)
                weight_gradient.addmm_(logits.T, tile)

    return step


def fused_cross_entropy(problem: Problem, **options: Any) -> Step:
    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return functional.linear_cross_entropy(
            hidden, weight, target, label_smoothing=SMOOTHING, reduction="sum", **options
        ).loss

    return step_of(loss, problem.inputs())


def stock_cross_entropy(problem: Problem) -> Step:
    from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss

    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        log_probs = F.log_softmax(F.linear(hidden, weight), -1, dtype=torch.float32)
        return label_smoothed_nll_loss(log_probs, target.clamp(min=0), SMOOTHING, 0)[0]

    return step_of(loss, problem.inputs())


def _smoothed(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target, label_smoothing=SMOOTHING, reduction="sum")


def torch_cross_entropy(problem: Problem, compiled: bool = False) -> Step:
    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return _smoothed(F.linear(hidden, weight), target)

    return step_of(torch.compile(loss) if compiled else loss, problem.inputs())


def fused_r3f(problem: Problem, **options: Any) -> Step:
    def loss(*inputs: Tensor) -> Tensor:
        return functional.linear_two_view_loss(
            *inputs, kl_weight=1.0, label_smoothing=SMOOTHING, reduction="sum", **options
        ).loss

    return step_of(loss, problem.inputs(views=2))


def _kl(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    return F.kl_div(
        F.log_softmax(logits_q, -1, dtype=torch.float32),
        F.softmax(logits_p, -1, dtype=torch.float32),
        reduction="sum",
    )


def plain_two_view(problem: Problem, scored_views: int = 1, compiled: bool = False) -> Step:
    def loss(hidden_a: Tensor, hidden_b: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        a, b = F.linear(hidden_a, weight), F.linear(hidden_b, weight)
        return sum(
            (_smoothed(view, target) for view in (a, b)[:scored_views]), _kl(a, b) + _kl(b, a)
        )

    return step_of(torch.compile(loss) if compiled else loss, problem.inputs(views=2))

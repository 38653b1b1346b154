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
from fairseq_ext.functional._distillation import head_distillation_loss
from fairseq_ext.functional._divergence import head_two_view_loss
from fairseq_ext.functional._head import Head
from fairseq_ext.functional._token_loss import Options

SMOOTHING = 0.1
PAD = -100
_OPTIONS = Options(label_smoothing=SMOOTHING, reduction="sum")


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


def bare_products(problem: Problem, views: int = 1, frozen: int = 0) -> Step:
    """Three products per view and one per frozen view, into buffers made beforehand."""
    hidden, weight, _ = (tensor.detach() for tensor in problem.inputs())
    logits = hidden.new_zeros(problem.tokens, problem.vocab)
    hidden_gradient, weight_gradient = torch.zeros_like(hidden), torch.zeros_like(weight)

    def step() -> None:
        for _ in range(views + frozen):
            torch.mm(hidden, weight.T, out=logits)
        for _ in range(views):
            torch.mm(logits, weight, out=hidden_gradient)
            torch.mm(logits.T, hidden, out=weight_gradient)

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


def fused_r3f(problem: Problem) -> Step:
    def loss(*inputs: Tensor) -> Tensor:
        return functional.linear_two_view_loss(
            *inputs, kl_weight=1.0, label_smoothing=SMOOTHING, reduction="sum"
        ).loss

    return step_of(loss, problem.inputs(views=2))


def _kl(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    return F.kl_div(
        F.log_softmax(logits_q, -1, dtype=torch.float32),
        F.softmax(logits_p, -1, dtype=torch.float32),
        reduction="sum",
    )


def plain_two_view(problem: Problem, scored_views: int = 1) -> Step:
    def loss(hidden_a: Tensor, hidden_b: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        a, b = F.linear(hidden_a, weight), F.linear(hidden_b, weight)
        return sum(
            (_smoothed(view, target) for view in (a, b)[:scored_views]), _kl(a, b) + _kl(b, a)
        )

    return step_of(loss, problem.inputs(views=2))


def fused_rdrop(problem: Problem) -> Step:
    def loss(a: Tensor, b: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return head_two_view_loss(
            Head((a, b), weight), target, _OPTIONS, kl_weight=1.0, scored_views=2
        ).loss

    return step_of(loss, problem.inputs(views=2))


def distillation(problem: Problem, fused: bool) -> Step:
    inputs = problem.inputs()
    teacher = (
        problem.random(problem.tokens).detach(),
        problem.random(problem.vocab, problem.dim**-0.5).detach(),
    )

    def ours(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        heads = Head((hidden,), weight), Head(teacher[:1], teacher[1])
        return head_distillation_loss(*heads, target, _OPTIONS, alpha=0.5, temperature=2).loss

    def plain(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = F.linear(hidden, weight)
        return 0.5 * _smoothed(logits, target) + 0.5 * 2**2 * _kl(
            F.linear(*teacher) / 2, logits / 2
        )

    return step_of(ours if fused else plain, inputs)

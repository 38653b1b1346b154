"""The loss heads to compare, and their inputs. They need torch, and not fairseq."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Step
from fairseq_ext import functional

SMOOTHING = 0.1
PAD = -100
_ALPHA, _TEMPERATURE = 0.5, 2.0

Loss = Callable[..., Tensor]
"""Takes the views, the weight and the target."""


@dataclass(frozen=True)
class Problem:
    tokens: int = 4096
    dim: int = 512
    vocab: int = 32768
    padding: float = 0.0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    @property
    def size(self) -> str:
        return f"{self.tokens} × {self.dim} × {self.vocab}"

    @property
    def precision(self) -> str:
        return {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(self.dtype, "fp32")

    def __str__(self) -> str:
        return f"{self.size}, {self.precision}"

    def inputs(self, views: int = 1) -> list[Tensor]:
        """The views, the weight and the target.

        The logits are peaked, as a trained model's are: one class, the target in 70% of the rows,
        has about half of the probability. Further views are the first with some noise.
        """
        torch.manual_seed(0)
        target, other = torch.randint(self.vocab, (2, self.tokens))
        favourite = target.where(torch.rand(self.tokens) < 0.7, other).to(self.device)
        target[torch.randperm(self.tokens)[: round(self.padding * self.tokens)]] = PAD
        weight = self._normal(self.vocab, self.dim**-0.5)
        hidden = self._normal(self.tokens, 2) + (math.log(self.vocab) + 2) * weight[favourite]
        leaves = [hidden, *(hidden + self._normal(self.tokens, 0.3) for _ in range(views - 1))]
        return [*(leaf.requires_grad_() for leaf in (*leaves, weight)), target.to(self.device)]

    def teacher_inputs(self, views: int = 1) -> list[Tensor]:
        """The student's views, the teacher's view and weight, the student's weight, the target."""
        *student, teacher, weight, target = self.inputs(views + 1)
        return [*student, teacher.detach(), weight.detach().clone(), weight, target]

    def _normal(self, rows: int, deviation: float) -> Tensor:
        return torch.randn(rows, self.dim, dtype=self.dtype, device=self.device).mul_(deviation)


def step_of(loss: Loss, inputs: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """One forward and backward pass."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(*inputs), leaves)


def bare_products(inputs: Sequence[Tensor], views: int = 1) -> Step:
    """Three products per view, into buffers made beforehand."""
    hidden, weight = inputs[0].detach(), inputs[-2].detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    hidden_gradient, weight_gradient = torch.zeros_like(hidden), torch.zeros_like(weight)

    def step() -> None:
        for _ in range(views):
            torch.mm(hidden, weight.T, out=logits)
        for _ in range(views):
            torch.mm(logits, weight, out=hidden_gradient)
            torch.mm(logits.T, hidden, out=weight_gradient)

    return step


def _options(**options: Any) -> dict[str, Any]:
    return {"label_smoothing": SMOOTHING, "smooth_over": "others", "reduction": "sum", **options}


def fused_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    return functional.linear_cross_entropy(hidden, weight, target, **_options(**options)).loss


def fused_two_view(a: Tensor, b: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    """R3F's head, or with `scored_views=2`, R-Drop's."""
    settings = _options(kl_weight=1.0, **options)
    return functional.linear_two_view_loss(a, b, weight, target, **settings).loss


def fused_distillation(
    student: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    weight: Tensor,
    target: Tensor,
    **options: Any,
) -> Tensor:
    settings = _options(alpha=_ALPHA, temperature=_TEMPERATURE, **options)
    return functional.linear_distillation_loss(
        student, weight, teacher, teacher_weight, target, **settings
    ).loss


def fused_divergence(
    student: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    weight: Tensor,
    target: Tensor,
    divergence: str,
    **options: Any,
) -> Tensor:
    terms = functional.Terms(teacher_weight=_ALPHA, temperature=_TEMPERATURE, divergence=divergence)
    settings = _options(terms=terms, teachers=[(teacher, teacher_weight, None)], **options)
    return functional.linear_objective([student], weight, target, **settings).loss


def fused_all_terms(
    a: Tensor,
    b: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    weight: Tensor,
    target: Tensor,
    **options: Any,
) -> Tensor:
    """Two scored views with a teacher."""
    terms = functional.Terms(
        scored_views=2, kl_weight=1.0, teacher_weight=_ALPHA, temperature=_TEMPERATURE
    )
    settings = _options(terms=terms, teachers=[(teacher, teacher_weight, None)], **options)
    return functional.linear_objective([a, b], weight, target, **settings).loss


def as_fused(loss: Loss) -> Loss:
    """As `fused_<name>` runs a criterion."""

    def fused(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        with functional.deferring(lambda shape: shape == weight.shape):
            return loss(hidden, weight, target)

    return fused


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _log_softmax(logits: Tensor) -> Tensor:
    return F.log_softmax(logits, -1, dtype=_wide(logits))


def _smoothed(log_probs: Tensor, target: Tensor) -> Tensor:
    """The passes over the logits of fairseq's `label_smoothed_nll_loss`, as a test confirms."""
    ignored, each = target[:, None] == PAD, SMOOTHING / (log_probs.shape[-1] - 1)
    at_target = log_probs.gather(-1, target[:, None].clamp(min=0)).masked_fill(ignored, 0)
    everywhere = log_probs.sum(-1, keepdim=True).masked_fill(ignored, 0)
    return (SMOOTHING + each - 1) * at_target.sum() - each * everywhere.sum()


def _kl(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    p = F.softmax(logits_p, -1, dtype=_wide(logits_p))
    return F.kl_div(_log_softmax(logits_q), p, reduction="sum")


def stock_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _smoothed(_log_softmax(F.linear(hidden, weight)), target)


def torch_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(hidden, weight).float()
    return F.cross_entropy(logits, target, label_smoothing=SMOOTHING, reduction="sum")


def torch_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, **chunking: Any
) -> Tensor:
    """With no smoothing, which would send it down its unchunked path. Needs torch 2.13."""
    options = torch.nn.LinearCrossEntropyOptions(**chunking)
    return F.linear_cross_entropy(hidden, weight, target, reduction="sum", options=options)


def plain_two_view(
    hidden_a: Tensor, hidden_b: Tensor, weight: Tensor, target: Tensor, scored_views: int = 1
) -> Tensor:
    """With one view scored, what fairseq's original R3F computes."""
    a, b = F.linear(hidden_a, weight), F.linear(hidden_b, weight)
    smoothed = (_smoothed(_log_softmax(view), target) for view in (a, b)[:scored_views])
    return sum(smoothed, _kl(a, b) + _kl(b, a))


def _distilled(logits: Tensor, cooled_teacher: Tensor, target: Tensor) -> Tensor:
    soft = _kl(cooled_teacher, logits / _TEMPERATURE)
    del cooled_teacher
    return (1 - _ALPHA) * _smoothed(_log_softmax(logits), target) + _ALPHA * _TEMPERATURE**2 * soft


def plain_distillation(
    student: Tensor, teacher: Tensor, teacher_weight: Tensor, weight: Tensor, target: Tensor
) -> Tensor:
    logits = F.linear(student, weight)
    return _distilled(logits, F.linear(teacher, teacher_weight) / _TEMPERATURE, target)


def plain_divergence(
    student: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    weight: Tensor,
    target: Tensor,
    divergence: str,
) -> Tensor:
    logits, live = F.linear(student, weight), target != PAD
    log_s = _log_softmax(logits / _TEMPERATURE)
    log_t = _log_softmax(F.linear(teacher, teacher_weight) / _TEMPERATURE)

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return ((log_p.exp() * (log_p - log_q)).sum(-1) * live).sum()

    if divergence == "jsd":
        log_mean = torch.logaddexp(log_s, log_t) - math.log(2)
        soft = (kl(log_s, log_mean) + kl(log_t, log_mean)) / 2
    else:
        soft = kl(log_s, log_t)
    return (1 - _ALPHA) * _smoothed(_log_softmax(logits), target) + _ALPHA * _TEMPERATURE**2 * soft


def plain_all_terms(
    a: Tensor, b: Tensor, teacher: Tensor, teacher_weight: Tensor, weight: Tensor, target: Tensor
) -> Tensor:
    a, b = F.linear(a, weight), F.linear(b, weight)
    teacher = F.linear(teacher, teacher_weight) / _TEMPERATURE
    return _distilled(a, teacher, target) + _distilled(b, teacher, target) + _kl(a, b) + _kl(b, a)


# Each head's unfused form, ours, and their inputs.
HEADS: dict[str, tuple[Loss, Loss, Callable[[Problem], list[Tensor]]]] = {
    "cross-entropy": (stock_cross_entropy, fused_cross_entropy, Problem.inputs),
    "R3F": (plain_two_view, fused_two_view, partial(Problem.inputs, views=2)),
    "distillation": (plain_distillation, fused_distillation, Problem.teacher_inputs),
    **{
        name: (
            partial(plain_divergence, divergence=divergence),
            partial(fused_divergence, divergence=divergence),
            Problem.teacher_inputs,
        )
        for name, divergence in (("reverse KL", "reverse"), ("JSD", "jsd"))
    },
    "all terms": (plain_all_terms, fused_all_terms, partial(Problem.teacher_inputs, views=2)),
}

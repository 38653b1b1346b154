"""Knowledge distillation (Hinton et al., 2015)."""

from __future__ import annotations

from torch import Tensor

from ._engine import LogProbs, Terms, check_range
from ._objective import linear_objective
from ._outputs import TwoViewOutput


def linear_distillation_loss(
    hidden: Tensor,
    weight: Tensor | LogProbs | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor | LogProbs | None,
    target: Tensor,
    *,
    alpha: float = 0.5,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    position_weight: Tensor | None = None,
    reduction: str = "mean",
    backend: str = "auto",
    tile_rows: int | None = None,
) -> TwoViewOutput:
    """`(1 - α) × cross-entropy + α T² KL(teacher‖student)`, with neither's logits matrix.

    Args:
        teacher_hidden: `[..., E]`. The teacher may have another width, and gets no gradient.
        teacher_weight: `[V, E]`, or None or `LOG_PROBS` as for `weight`.
        alpha: the KL term's share of the loss.
        temperature: T, which divides both models' logits in the KL term.

    The other arguments are those of `linear_cross_entropy`. `kl` is the sum without α T².

    >>> import torch
    >>> hidden, weight, target = torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([0, 1])
    >>> teacher_logits = torch.tensor([[0.5, 0.5, 0, 0]] * 2).log()
    >>> linear_distillation_loss(hidden, weight, teacher_logits, None, target, alpha=1.0).loss
    tensor(0.6931)
    """
    check_range("alpha", alpha, 0, 1)
    out = linear_objective(
        [hidden],
        weight,
        target,
        bias=bias,
        terms=Terms(teacher_weight=alpha, temperature=temperature),
        teachers=[(teacher_hidden, teacher_weight, teacher_bias)],
        label_smoothing=label_smoothing,
        smooth_over=smooth_over,
        z_loss=z_loss,
        ignore_index=ignore_index,
        position_weight=position_weight,
        reduction=reduction,
        backend=backend,
        tile_rows=tile_rows,
    )
    return TwoViewOutput(out.loss, out.nll, out.correct, out.count, out.teacher_kl)

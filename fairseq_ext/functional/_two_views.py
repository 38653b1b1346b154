"""Losses that compare two views of the same positions."""

from __future__ import annotations

from torch import Tensor

from ._engine import LogProbs, Terms
from ._objective import linear_objective
from ._outputs import TwoViewOutput
from ._parallel import VocabShard


def symmetric_kl(logits_a: Tensor, logits_b: Tensor) -> Tensor:
    """`KL(p‖q) + KL(q‖p)` in nats, for the softmaxes p and q of two `[..., V]` tensors.

    Returns one value per position, `[...]`, differentiable in both arguments.

    >>> import torch
    >>> symmetric_kl(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[0.5, 0.5]]).log())
    tensor([0.4159])
    """
    terms = Terms(scored_views=0, kl_weight=1)
    return linear_objective([logits_a, logits_b], None, None, terms=terms, reduction="none").loss


def linear_two_view_loss(
    hidden_a: Tensor,
    hidden_b: Tensor,
    weight: Tensor | LogProbs | None,
    target: Tensor,
    *,
    kl_weight: float,
    bias: Tensor | None = None,
    scored_views: int = 1,
    kl_on_ignored: bool = False,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    position_weight: Tensor | None = None,
    reduction: str = "mean",
    shard: VocabShard | None = None,
    backend: str = "auto",
    tile_rows: int | None = None,
) -> TwoViewOutput:
    """Cross-entropy of view a plus `kl_weight` times the symmetric KL, with no logits matrix.

    This is the head of R3F (Aghajanyan et al., 2020). Gradients flow to both views.

    Args:
        hidden_a: `[..., D]`.
        hidden_b: `[..., D]`.
        kl_weight: the weight of `KL(p‖q) + KL(q‖p)`.
        scored_views: 1, or 2 for a cross-entropy on both views as in R-Drop, or 0 for none.
            `nll` and `correct` add up over them.
        kl_on_ignored: count the divergence at ignored positions too. `"mean"` still divides by
            the number of positions that are not ignored.

    The other arguments are those of `linear_cross_entropy`.

    >>> import torch
    >>> hidden, weight = torch.ones(2, 8), torch.eye(4, 8)
    >>> linear_two_view_loss(hidden, hidden, weight, torch.tensor([0, 1]), kl_weight=1.0).kl
    tensor(0.)
    """
    out = linear_objective(
        [hidden_a, hidden_b],
        weight,
        target,
        bias=bias,
        terms=Terms(scored_views=scored_views, kl_weight=kl_weight, kl_on_ignored=kl_on_ignored),
        label_smoothing=label_smoothing,
        smooth_over=smooth_over,
        z_loss=z_loss,
        ignore_index=ignore_index,
        position_weight=position_weight,
        reduction=reduction,
        shard=shard,
        backend=backend,
        tile_rows=tile_rows,
    )
    return TwoViewOutput(out.loss, out.nll, out.correct, out.count, out.kl)

"""Losses that compare two views of the same positions."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ._checks import check_range
from ._head import Head
from ._shard import VocabShard
from ._token_loss import Options, TwoViewOutput, token_loss
from ._two_view import TwoView


def head_two_view_loss(
    head: Head,
    target: Tensor,
    options: Options,
    *,
    kl_weight: float,
    scored_views: int = 1,
    kl_on_ignored: bool = False,
) -> TwoViewOutput:
    """`nll` and `correct` add up over the `scored_views` that have a cross-entropy."""
    check_range("kl_weight", kl_weight)
    kind = "logits" if head.weight is None else "hidden"
    objective = partial(TwoView, scored=scored_views, kl_weight=kl_weight)
    names = [f"{kind}_a", f"{kind}_b"]
    fields = token_loss(objective, head, names, target, options, visit_ignored=kl_on_ignored)
    return TwoViewOutput(**fields)


def symmetric_kl(logits_a: Tensor, logits_b: Tensor) -> Tensor:
    """`KL(p‖q) + KL(q‖p)` in nats, for the softmaxes p and q of two `[..., V]` tensors.

    Returns one value per position, `[...]`, differentiable in both arguments.

    >>> import torch
    >>> symmetric_kl(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[0.5, 0.5]]).log())
    tensor([0.4159])
    """
    unused_target = logits_a.new_zeros(logits_a.shape[:-1], dtype=torch.long)
    head, options = Head((logits_a, logits_b)), Options(reduction="none")
    return head_two_view_loss(head, unused_target, options, kl_weight=1.0, scored_views=0).loss


def linear_two_view_loss(
    hidden_a: Tensor,
    hidden_b: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    kl_weight: float,
    bias: Tensor | None = None,
    kl_on_ignored: bool = False,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    shard: VocabShard | None = None,
    backend: str = "auto",
    tile_rows: int | None = None,
) -> TwoViewOutput:
    """Cross-entropy of view a plus `kl_weight` times the symmetric KL, with no logits matrix.

    This is the head of R3F (Aghajanyan et al., 2020). Gradients flow to both views.

    Args:
        hidden_a: `[..., D]`, the view that `nll` and `correct` describe.
        hidden_b: `[..., D]`.
        kl_weight: the weight of `KL(p‖q) + KL(q‖p)`.
        kl_on_ignored: count the divergence at ignored positions too. `"mean"` still divides by
            the number of positions that are not ignored.

    The other arguments are those of `linear_cross_entropy`.

    >>> import torch
    >>> hidden, weight = torch.ones(2, 8), torch.eye(4, 8)
    >>> linear_two_view_loss(hidden, hidden, weight, torch.tensor([0, 1]), kl_weight=1.0).kl
    tensor(0.)
    """
    options = Options(
        label_smoothing, smooth_over, z_loss, ignore_index, reduction, shard, backend, tile_rows
    )
    head = Head((hidden_a, hidden_b), weight, bias)
    return head_two_view_loss(
        head, target, options, kl_weight=kl_weight, kl_on_ignored=kl_on_ignored
    )

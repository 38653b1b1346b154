"""Losses that compare two views of the same positions."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from . import _triton
from ._cross_entropy import CrossEntropy
from ._engine import (
    Head,
    LogitBounds,
    Options,
    Stats,
    Targets,
    TwoViewOutput,
    check_range,
    token_loss,
)
from ._log_probs import LOG_PROBS, LogProbs, head_of, score_log_probs
from ._parallel import VocabShard

_SUMMED = ("loss", "nll", "correct")


class TwoView(CrossEntropy):
    """Cross-entropy of the first `scored` views plus `kl_weight` times their symmetric KL.

    With p and q the views' distributions and d the difference of their shifted logits,

        KL(p‖q) + KL(q‖p) = Σ (p - q) d
        ∂/∂a = p (d - Σ p d) + (p - q)
        ∂/∂b = -q (d - Σ q d) - (p - q)

    so no logarithm is needed. Subtracting before summing keeps the result accurate when the views
    nearly agree. Further statistics: `kl`, and `mean_gap`, which is Σ p d.
    """

    def __init__(self, targets: Targets, scored: int, kl_weight: float) -> None:
        super().__init__(targets, scored)
        self.kl_weight = kl_weight

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = saved_stats or self.measure_logits(logits, rows)
        shifted = logits - stats["max_logit"][..., None]
        # A shard's softmax does its own shifting.
        probabilities = p, q = self.softmax(logits if self.targets.sharded else shifted, stats)
        gap, scratch = shifted
        # A class that both views mask with -inf adds nothing.
        gap.sub_(scratch).nan_to_num_(0.0, torch.inf, -torch.inf)
        excess = p - q
        if saved_stats is None:
            mean_gap = torch.mul(p, gap, out=scratch).sum(-1)
            # Σ (p - q) is 0 but for the normalisers' rounding, which would swamp a tiny KL and a
            # confident model's gradient. As part of `mean_gap` it cancels itself in the gradient.
            rounding = excess.sum(-1)
            kl = torch.mul(excess, gap, out=scratch).sum(-1)
            stats["mean_gap"] = mean_gap + rounding
            stats["kl"] = kl.addcmul_(rounding, mean_gap.nan_to_num_(posinf=0), value=-1)
        if upstream is None:
            return stats

        scored, weight = self.scored, self.kl_weight
        factors = torch.stack([-stats["mean_gap"], stats["mean_gap"] - stats["kl"]]).mul_(weight)
        factors[:scored] += self.softmax_factor(stats, rows)
        p.mul_(torch.add(factors[0, :, None], gap, alpha=weight, out=scratch))
        q.mul_(torch.sub(factors[1, :, None], gap, alpha=weight, out=scratch))
        p.add_(excess, alpha=weight)
        q.sub_(excess, alpha=weight)
        self.write_gradient(probabilities[:scored], logits[:scored], rows, upstream)
        torch.mul(probabilities[scored:], upstream[:, None], out=logits[scored:])
        return stats

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = saved_stats or _triton.measure_two_views(tile, self.targets, rows, self.scored)
        if upstream is not None:
            _triton.two_view_gradient(
                tile, self.targets, rows, stats, upstream, self.scored, self.kl_weight
            )
        return stats

    def gradient_bound(self, logits: LogitBounds) -> float | Tensor:
        # If no two logits differ by more than r, neither p (d - Σ p d) nor p - q exceeds r / 2.
        return super().gradient_bound(logits) + self.kl_weight * logits.gap

    def merge(self, shards: Stats) -> Stats:
        stats = super().merge(shards)
        below = shards["max_logit"] - stats["max_logit"]
        mass_p, mass_q = (shards["sum_exp"] * below.exp() / stats["sum_exp"]).unbind(1)
        # Each shard measured d from its own maxima, under its own conditional distributions.
        gaps = shards["mean_gap"] + below[:, 0] - below[:, 1]
        stats["mean_gap"] = (mass_p * gaps).sum(0)
        between = (mass_p - mass_q) * (gaps - stats["mean_gap"])
        stats["kl"] = (between + mass_q * shards["kl"]).sum(0)
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        values = super().evaluate(stats)
        values["kl"] = stats["kl"].clamp(min=0)
        if self.kl_weight:
            values["loss"].add_(values["kl"], alpha=self.kl_weight)
        return values


def _two_view_loss(
    head: Head,
    target: Tensor,
    options: Options,
    *,
    kl_weight: float,
    scored_views: int = 1,
    kl_on_ignored: bool = False,
) -> TwoViewOutput:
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
    return _two_view_loss(head, unused_target, options, kl_weight=1.0, scored_views=0).loss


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
    options = Options(
        label_smoothing, smooth_over, z_loss, ignore_index, reduction, shard, backend, tile_rows
    )
    if scored_views not in (0, 1, 2):
        raise ValueError(f"scored_views must be 0, 1 or 2, got {scored_views}")
    head = head_of((hidden_a, hidden_b), weight, bias)
    loss = partial(
        _two_view_loss, head, target, options, kl_weight=kl_weight, kl_on_ignored=kl_on_ignored
    )
    if weight is not LOG_PROBS:
        return loss(scored_views=scored_views)
    result = loss(scored_views=0)
    for view in head.views[:scored_views]:
        hard = score_log_probs(view, target, options)
        sums = {name: getattr(result, name) + getattr(hard, name) for name in _SUMMED}
        result = replace(result, **sums)
    return result

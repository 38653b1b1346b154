"""Per-tile maths of the symmetric KL divergence between two views."""

from __future__ import annotations

import torch
from torch import Tensor

from ._objective import Stats
from ._softmax import CrossEntropy, Targets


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
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = self.shift(logits, rows, known)
        p, q = logits
        # A class that both views mask with -inf adds nothing.
        gap = torch.sub(p, q).nan_to_num_(0.0, torch.inf, -torch.inf)
        self.exponentiate(logits, stats)
        logits.mul_(stats["total"].clamp(min=1).reciprocal_()[..., None])
        excess = p - q
        scratch = torch.empty_like(gap)
        if known is None:
            stats["mean_gap"] = torch.mul(p, gap, out=scratch).sum(-1)
            # Σ (p - q) is 0 but for the normalisers' rounding, which would swamp a tiny KL.
            rounding = excess.sum(-1) * stats["mean_gap"].nan_to_num(posinf=0)
            stats["kl"] = torch.mul(excess, gap, out=scratch).sum(-1) - rounding
        if upstream is None:
            return stats

        level, kl_upstream, scored_upstream = self.gradient_factors(stats, rows, upstream)
        gap.mul_(kl_upstream[:, None])
        excess.mul_(kl_upstream[:, None])
        torch.addcmul(excess, p, torch.add(level[0, :, None], gap, out=scratch), out=p)
        q.mul_(torch.sub(level[1, :, None], gap, out=scratch)).sub_(excess)
        self.subtract_target(logits, rows, scored_upstream)
        return stats

    def gradient_factors(
        self, stats: Stats, rows: slice, upstream: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Per row: the factors of p and q that all classes share, of the KL, and of the target."""
        kl_upstream = upstream * self.kl_weight
        scored_upstream = upstream * self.live[rows]
        level = torch.stack([-stats["mean_gap"], stats["mean_gap"] - stats["kl"]]) * kl_upstream
        level[: self.scored] += self.softmax_weight(stats, scored_upstream)
        return level, kl_upstream, scored_upstream

    def merge(self, shards: Stats) -> Stats:
        stats = super().merge(shards)
        below = shards["peak"] - stats["peak"]
        mass_p, mass_q = (shards["total"] * below.exp() / stats["total"]).unbind(1)
        # Each shard measured d from its own peaks, under its own conditional distributions.
        gaps = shards["mean_gap"] + below[:, 0] - below[:, 1]
        stats["mean_gap"] = (mass_p * gaps).sum(0)
        between = (mass_p - mass_q) * (gaps - stats["mean_gap"])
        stats["kl"] = (between + mass_q * shards["kl"]).sum(0)
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        values = super().evaluate(stats)
        values["kl"] = stats["kl"].clamp(min=0)
        if self.kl_weight:
            values["loss"] += self.kl_weight * values["kl"]
        return values

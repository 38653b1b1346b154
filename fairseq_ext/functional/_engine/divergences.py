"""The KL terms of one block of logits, in PyTorch. They work in place wherever they can."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .objective import Stats, sum_exp_of
from .terms import Terms

# So that a class which is masked with -inf adds 0, and not NaN.
_LOWEST_LOG_PROB = -1e4


class ViewsDivergence:
    """The symmetric KL of two views. It uses up their `shifted` logits.

    With p and q their distributions and d the difference of their shifted logits,

        KL(p‖q) + KL(q‖p) = Σ (p - q) d
        ∂/∂a = p (d - Σ p d) + (p - q)
        ∂/∂b = -q (d - Σ q d) - (p - q)

    so no logarithm is needed. Subtracting before summing keeps the result accurate when the views
    nearly agree. Statistics: `kl`, and `mean_gap`, which is Σ p d.
    """

    def __init__(self, shifted: Tensor, probabilities: Tensor) -> None:
        (self._p, self._q), (self._gap, self._scratch) = probabilities, shifted
        # A class that both views mask with -inf adds nothing.
        self._gap.sub_(self._scratch).nan_to_num_(0.0, torch.inf, -torch.inf)
        self._excess = self._p - self._q

    def measure(self, stats: Stats) -> None:
        mean_gap = torch.mul(self._p, self._gap, out=self._scratch).sum(-1)
        # Σ (p - q) is 0 but for the normalisers' rounding, which would swamp a tiny KL and a
        # confident model's gradient. As part of `mean_gap` it cancels itself in the gradient.
        rounding = self._excess.sum(-1)
        kl = torch.mul(self._excess, self._gap, out=self._scratch).sum(-1)
        stats["mean_gap"] = mean_gap + rounding
        stats["kl"] = kl.addcmul_(rounding, mean_gap.nan_to_num_(posinf=0), value=-1)

    def overwrite_with_gradient(
        self, stats: Stats, weight: float, factor: Tensor | float, supervised: int
    ) -> None:
        """The first `supervised` views also keep `factor` times their probabilities."""
        p, q, gap, scratch = self._p, self._q, self._gap, self._scratch
        factors = torch.stack([-stats["mean_gap"], stats["mean_gap"] - stats["kl"]]).mul_(weight)
        factors[:supervised].add_(factor)
        p.mul_(torch.add(factors[0, :, None], gap, alpha=weight, out=scratch))
        q.mul_(torch.sub(factors[1, :, None], gap, alpha=weight, out=scratch))
        p.add_(self._excess, alpha=weight)
        q.sub_(self._excess, alpha=weight)

    @staticmethod
    def merge(shards: Stats, below: Tensor, masses: Tensor) -> Stats:
        """Per shard and view, `below` is its maximum less the highest, and `masses` its share."""
        mass_p, mass_q = masses.unbind(1)
        # Each shard measured d from its own maxima, under its own conditional distributions.
        gaps = shards["mean_gap"] + below[:, 0] - below[:, 1]
        mean_gap = (mass_p * gaps).sum(0)
        between = (mass_p - mass_q) * (gaps - mean_gap)
        return {"mean_gap": mean_gap, "kl": (between + mass_q * shards["kl"]).sum(0)}


class TeacherDivergence:
    """KL(t‖s) at temperature T, for each scored view's s and the mean t of the teachers'.

    Its gradient is (s - t) / T. Statistic: `teacher_kl`, the sum over the scored views.
    """

    def __init__(self, logits: Tensor, probabilities: Tensor, stats: Stats, terms: Terms) -> None:
        self._scored, self._teachers = slice(terms.scored_views), slice(len(probabilities), None)
        cooling = 1 / terms.temperature
        offsets = stats["max_logit"][..., None] * -cooling
        self._own, self._theirs = (
            torch.add(offsets[part], logits[part], alpha=cooling)
            for part in (self._scored, self._teachers)
        )
        self._s = probabilities[self._scored] if cooling == 1 else self._own.softmax(-1)
        each = self._theirs.softmax(-1)
        self._t = each if len(each) == 1 else each.mean(0, keepdim=True)

    def measure(self, stats: Stats) -> None:
        sums = sum_exp_of(self._s, stats["argmax"][self._scored])
        if len(self._theirs) == 1:
            # From the logits, which spares a logarithm and is exact where the two agree.
            theirs = self._theirs
            sums /= sum_exp_of(self._t, stats["argmax"][self._teachers])
        else:
            theirs = torch.log(self._t, out=self._theirs[:1])
            # A teacher's NaN fills its row, and `nansum` would hide it.
            sums.add_(self._t[..., 0] * 0)
        gaps = torch.sub(theirs, self._own, out=self._own)
        gap, ratio = (gaps[0], sums[0]) if len(gaps) == 1 else (gaps[0].add_(gaps[1]), sums.prod(0))
        # A class to which the teachers give no probability adds nothing.
        stats["teacher_kl"] = gap.mul_(self._t[0]).nansum(-1).add_(ratio.log_())

    def gradient(self, stats: Stats) -> Tensor:
        """T times the gradient of each scored view's KL."""
        return torch.sub(self._s, self._t, out=self._own)


class StudentKL:
    """KL(s‖r), where r is t for the reverse KL. For JSD it is m, and KL(t‖m) is added.

    With d = log(s / r), the gradient is s (d - Σ s d) / T, or for JSD half of that. Statistics:
    `teacher_kl`, and for each scored view `mean_ratio`, which is Σ s d.
    """

    def __init__(self, logits: Tensor, probabilities: Tensor, stats: Stats, terms: Terms) -> None:
        scored, cooling = slice(terms.scored_views), 1 / terms.temperature
        offsets = stats["max_logit"][..., None] * -cooling
        log_s, log_t = (
            torch.add(offsets[part], logits[part], alpha=cooling).log_softmax(-1)
            for part in (scored, slice(len(probabilities), None))
        )
        log_t = log_t[0] if len(log_t) == 1 else log_t.logsumexp(0) - math.log(len(log_t))
        self._s = probabilities[scored] if cooling == 1 else log_s.exp()
        self._log_r = self._log_t = log_t.clamp_(min=_LOWEST_LOG_PROB)
        self._t = log_t.exp() if terms.divergence == "jsd" else None
        if self._t is not None:
            mean = torch.lerp(self._s, self._t, 0.5)
            self._log_r = mean.clamp_(min=torch.finfo(mean.dtype).tiny).log_()
        self._ratio = log_s.clamp_(min=_LOWEST_LOG_PROB).sub_(self._log_r)

    def measure(self, stats: Stats) -> None:
        each = stats["mean_ratio"] = (self._s * self._ratio).sum(-1)
        if self._t is not None:
            gaps = torch.sub(self._log_t, self._log_r, out=self._log_r)
            each = (each + gaps.mul_(self._t).sum(-1)) / 2
        stats["teacher_kl"] = each.sum(0)

    def gradient(self, stats: Stats) -> Tensor:
        pull = self._ratio.sub_(stats["mean_ratio"][..., None]).mul_(self._s)
        return pull if self._t is None else pull.mul_(0.5)

"""Per-tile maths of label-smoothed cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ._objective import Objective, Stats

_SEARCH_RUN = 128


def row_maximum(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum and its first index."""
    width = logits.shape[-1]
    if logits.device.type != "cpu" or width < 8 * _SEARCH_RUN:
        return logits.max(-1)
    # On CPU `amax` is vectorised and `max` is not: find the best run first, then search only it.
    runs = logits.unfold(-1, _SEARCH_RUN, _SEARCH_RUN).amax(-1)
    if width % _SEARCH_RUN:
        runs = torch.cat([runs, logits[..., -_SEARCH_RUN:].amax(-1, keepdim=True)], dim=-1)
    start = runs.argmax(-1).mul_(_SEARCH_RUN).clamp_(max=width - _SEARCH_RUN)
    peak, offset = logits.gather(-1, start[..., None] + torch.arange(_SEARCH_RUN)).max(-1)
    return peak, start + offset


@dataclass(frozen=True)
class Targets:
    """The distribution to learn: `on` at `classes`, and `off` at each other class.

    This rank's logits are those of classes `start` to `stop - 1`. A row whose class is negative
    has no cross-entropy.
    """

    classes: Tensor
    on: float
    off: float
    z_loss: float
    start: int
    stop: int


class CrossEntropy(Objective):
    """Cross-entropy, summed over the first `scored` views.

    Statistics, per view: `peak`, the largest logit, and `total`, the sum of exp(logit - peak).
    Per scored view: `best`, the argmax; `picked`, the target's logit; and `spread`, the sum of
    (logit - peak), which only smoothing needs.
    """

    def __init__(self, targets: Targets, scored: int = 1) -> None:
        self.targets = targets
        self.scored = scored
        classes = targets.classes
        self.live = classes >= 0
        self.owned = (classes >= targets.start) & (classes < targets.stop)
        column = (classes - targets.start).clamp_(0, max(0, targets.stop - targets.start - 1))
        self.column = column[None, :, None].expand(scored, -1, -1)

    def shift(self, logits: Tensor, rows: slice, known: Stats | None) -> Stats:
        """Subtract each row's peak in place, and measure what needs the logits themselves."""
        if known is not None:
            logits.sub_(known["peak"][..., None])
            return known
        peak, best = row_maximum(logits)
        # A shard whose logits are all -inf must give a total of 0, not NaN.
        peak.clamp_(min=torch.finfo(peak.dtype).min)
        scored = logits[: self.scored]
        picked = scored.gather(-1, self.column[:, rows]).squeeze(-1)
        logits.sub_(peak[..., None])
        spread = scored.sum(-1) if self.targets.off else torch.zeros_like(picked)
        return {"peak": peak, "best": best[: self.scored], "picked": picked, "spread": spread}

    @staticmethod
    def exponentiate(shifted: Tensor, stats: Stats) -> None:
        shifted.exp_()
        if "total" not in stats:
            stats["total"] = shifted.sum(-1)

    def softmax_weight(self, stats: Stats, upstream: Tensor) -> Tensor:
        """The factor of the probabilities in the gradient, `[scored, rows]`."""
        if not self.targets.z_loss:
            return upstream.expand(self.scored, -1)
        log_normaliser = (stats["peak"] + stats["total"].log())[: self.scored]
        return upstream * (1 + 2 * self.targets.z_loss * log_normaliser)

    def subtract_target(self, gradient: Tensor, rows: slice, upstream: Tensor) -> None:
        on, off = self.targets.on, self.targets.off
        scored = gradient[: self.scored]
        if off:
            scored.sub_((upstream * off)[:, None])
        at_target = (upstream * (off - on)).mul_(self.owned[rows])
        scored.scatter_add_(-1, self.column[:, rows], at_target[:, None].expand(self.scored, -1, 1))

    def process(
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = self.shift(logits, rows, known)
        self.exponentiate(logits, stats)
        if upstream is not None:
            logits.mul_((self.softmax_weight(stats, upstream) / stats["total"])[..., None])
            self.subtract_target(logits, rows, upstream)
        return stats

    def for_merge(self, stats: Stats) -> Stats:
        first = stats["peak"][0]
        return {
            **stats,
            "best": stats["best"] + self.targets.start,
            "picked": stats["picked"].masked_fill(~self.owned, 0),
            "width": first.new_full((1, 1), self.targets.stop - self.targets.start),
        }

    def merge(self, shards: Stats) -> Stats:
        peak = shards["peak"].amax(0)
        below = shards["peak"] - peak
        scored_below = below[:, : self.scored]
        spread = shards["spread"] + shards["width"] * scored_below
        return {
            "peak": peak,
            "total": (shards["total"] * below.exp()).sum(0),
            "best": shards["best"].masked_fill(scored_below < 0, torch.inf).amin(0),
            "picked": shards["picked"].sum(0),
            "spread": spread.sum(0) if self.targets.off else shards["spread"][0],
        }

    def evaluate(self, stats: Stats) -> Stats:
        on, off = self.targets.on, self.targets.off
        peak, log_total = stats["peak"][: self.scored], stats["total"][: self.scored].log()
        surprise = peak - stats["picked"]
        loss = log_total + (on - off) * surprise - off * stats["spread"]
        if self.targets.z_loss:
            loss += self.targets.z_loss * (peak + log_total).square()
        return {
            "loss": loss.sum(0).masked_fill_(~self.live, 0),
            "nll": (log_total + surprise).sum(0).masked_fill_(~self.live, 0),
            "correct": (stats["best"] == self.targets.classes).sum(0),
        }

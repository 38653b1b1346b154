"""The one objective of cross-entropy, two views and teachers.

Every term's gradient in a view's logits combines a few rows of probabilities and the target, so a
block is measured and differentiated once, whichever terms are on.
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from .. import _triton
from .divergences import StudentKL, TeacherDivergence, ViewsDivergence
from .objective import Objective, Stats, accumulation_dtype, row_maximum, sum_exp_of
from .projection import LogitBounds
from .targets import Targets
from .terms import CROSS_ENTROPY, Terms


class SoftmaxObjective(Objective):
    """The formula of `linear_objective`, for a tile of one or two views and then the teachers.

    Without `supervised` the cross-entropy is left out. Statistics, beside the divergences':

    - `max_logit` and its `argmax`, per view and teacher;
    - `sum_exp`, the sum of exp(logit - max), per view;
    - `target_logit` and with smoothing `shifted_sum`, the sum of (logit - max), per view that has
      a cross-entropy.
    """

    has_kernel: ClassVar[bool] = True
    offsets: Tensor | None = None
    """For each row of a single view: the gradient of the sum of its logits."""

    def __init__(
        self,
        targets: Targets,
        terms: Terms = CROSS_ENTROPY,
        views: int = 1,
        teachers: int = 0,
        *,
        supervised: bool = True,
    ) -> None:
        self.targets, self.terms, self.views, self.teachers = targets, terms, views, teachers
        self._supervised = terms.scored_views if supervised else 0
        self._share = terms.likelihood_share if supervised else 0
        self.has_gradient = bool(self._share or terms.kl_weight or terms.teacher_weight)
        self._kernels = _triton.Kernels(
            views, terms.scored_views, teachers, terms.temperature, terms.divergence
        )

    @property
    def variant(self) -> tuple[object, ...]:
        return tuple(self._kernels.settings.values())

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        targets, terms, own = self.targets, self.terms, logits[: self.views]
        stats = saved_stats or self._find_maxima(logits)
        shifted = own - stats["max_logit"][:2, :, None] if self.views == 2 else None
        # A shard's softmax does its own shifting.
        probabilities = self._softmax(own if shifted is None or targets.sharded else shifted, stats)
        if saved_stats is None:
            self._measure_targets(logits, shifted, rows, stats)
        pair = None if shifted is None else ViewsDivergence(shifted, probabilities)
        kind = TeacherDivergence if terms.divergence == "forward" else StudentKL
        taught = kind(logits, probabilities, stats, terms) if self.teachers else None
        for divergence in (pair, taught):
            if divergence and saved_stats is None:
                divergence.measure(stats)
        if upstream is None:
            return stats

        live = None if targets.live is None else targets.live[rows]
        # Before the probabilities are overwritten: at temperature 1 it reads them.
        pull = taught.gradient(stats) if taught else None
        if pull is not None and live is not None:
            pull.mul_(live[:, None])
        gradient, factor = probabilities, self._softmax_factor(stats, live)
        if pair:
            pair.overwrite_with_gradient(stats, terms.kl_weight, factor, self._supervised)
        elif isinstance(factor, Tensor):
            gradient.mul_(factor[..., None])
        elif factor != 1:
            gradient.mul_(factor)
        if pull is not None:
            gradient[: len(pull)].add_(pull, alpha=terms.teacher_weight * terms.temperature)
        self._write(gradient, own, rows, upstream)
        if self.offsets is not None:
            own.add_(self.offsets[rows, None])
        return stats

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        targets, terms, kernels = self.targets, self.terms, self._kernels
        stats = saved_stats or kernels.measure(tile, targets.width, targets.columns[rows])
        if saved_stats is None:
            stats["sum_exp"] = stats["sum_exp"][: self.views]
            stats["target_logit"] = stats["target_logit"][: self._supervised]
            shifted_sum = stats.pop("shifted_sum")[: self._supervised]
            stats.update({"shifted_sum": shifted_sum} if targets.off else {})
        if upstream is not None:
            smoothing = (targets.on, targets.off, targets.z_loss)
            weights = (self._share, terms.kl_weight, terms.teacher_weight * terms.temperature)
            classes = targets.classes[rows]
            offsets = None if self.offsets is None else self.offsets[rows]
            kernels.write_gradient(
                tile, stats, upstream, classes, targets.start, smoothing, weights, offsets
            )
        return stats

    def gradient_bound(self, logits: LogitBounds) -> float | Tensor | None:
        terms, z_loss = self.terms, self.targets.z_loss
        if self.teachers and terms.divergence == "reverse":
            return None  # it grows with the teachers' logits
        bound = self._share * (1 + 2 * z_loss * logits.log_normalizer if z_loss else 1)
        bound = bound + terms.teacher_weight * terms.temperature if self.teachers else bound
        # If no two logits differ by more than r, neither p (d - Σ p d) nor p - q exceeds r / 2.
        return bound + terms.kl_weight * logits.gap if self.views == 2 else bound

    def _columns(self, rows: slice) -> Tensor:
        return self.targets.columns[None, rows, None].expand(self._supervised, -1, -1)

    def _find_maxima(self, logits: Tensor) -> Stats:
        max_logit, argmax = row_maximum(logits)
        max_logit = max_logit.to(accumulation_dtype(logits.dtype))
        if self.targets.sharded:
            # A shard whose logits are all -inf must give a sum of 0, not NaN.
            max_logit.clamp_(min=torch.finfo(max_logit.dtype).min)
        return {"max_logit": max_logit, "argmax": argmax}

    def _measure_targets(
        self, logits: Tensor, shifted: Tensor | None, rows: slice, stats: Stats
    ) -> None:
        classes = (slice(self._supervised), slice(None), slice(self.targets.width))
        scored, top = logits[classes], stats["max_logit"][: self._supervised]
        stats["target_logit"] = scored.gather(-1, self._columns(rows)).squeeze(-1)
        if self.targets.off and scored.dtype != top.dtype:
            # Half-precision logits lose nothing that matters by being added up unshifted.
            total = scored.sum(-1, dtype=top.dtype)
            stats["shifted_sum"] = total.sub_(top, alpha=self.targets.width)
        elif self.targets.off:
            below = scored - top[..., None] if shifted is None else shifted[classes]
            stats["shifted_sum"] = below.sum(-1)

    def _softmax(self, logits: Tensor, stats: Stats) -> Tensor:
        """The probabilities in at least fp32, as a new tensor. Measures `sum_exp` if need be."""
        if self.targets.sharded:
            exponentials = (logits - stats["max_logit"][..., None]).exp_()
            if "sum_exp" not in stats:
                stats["sum_exp"] = exponentials.sum(-1)
            return exponentials.div_(stats["sum_exp"].clamp(min=1)[..., None])
        # One pass where subtracting, exponentiating, summing and dividing would be four.
        probabilities = logits.softmax(-1, dtype=stats["max_logit"].dtype)
        if "sum_exp" not in stats:
            stats["sum_exp"] = sum_exp_of(probabilities, stats["argmax"][: self.views])
        return probabilities

    def _softmax_factor(self, stats: Stats, live: Tensor | None) -> Tensor | float:
        """The factor of a view's probabilities in the gradient of its cross-entropy."""
        factor: Tensor | float = self._share
        if self._supervised and (z_loss := self.targets.z_loss):
            views = slice(self._supervised)
            log_normalizer = stats["max_logit"][views] + stats["sum_exp"][views].log()
            factor = log_normalizer.mul_(2 * z_loss * factor).add_(factor)
        return factor if live is None else factor * live.to(stats["sum_exp"].dtype)

    def _write(self, gradient: Tensor, out: Tensor, rows: slice, upstream: Tensor) -> None:
        """Take the target distribution from `gradient`, and scale it into `out`.

        It is rounded to the dtype of `out` only at the end, since p - 1 cancels.
        """
        targets, scale, supervised = self.targets, upstream[:, None], self._supervised
        if supervised:
            step = gradient.new_full((1, 1, 1), self._share * (targets.off - targets.on))
            step = step if targets.owned is None else step * targets.owned[rows, None]
            steps = step.expand(supervised, gradient.shape[1], 1)
            gradient[:supervised].scatter_add_(-1, self._columns(rows), steps)
        smoothed = supervised if targets.off else 0
        if smoothed < self.views:
            torch.mul(gradient[smoothed:], scale, out=out[smoothed:])
        if not smoothed:
            return
        gradient, out = gradient[:smoothed], out[:smoothed]
        offset = scale * (-self._share * targets.off)
        offset = offset if targets.live is None else offset * targets.live[rows, None]
        if out.device.type == "cpu" and out.dtype == gradient.dtype:
            # On the CPU `addcmul` is not vectorised when two operands are broadcast.
            torch.add(gradient.mul_(scale), offset, out=out)
        else:
            torch.addcmul(offset, gradient, scale, out=out)

    def for_merge(self, stats: Stats) -> Stats:
        assert self.targets.owned is not None
        return {
            **stats,
            "argmax": stats["argmax"] + self.targets.start,
            "target_logit": stats["target_logit"].where(self.targets.owned, 0),
            "width": stats["max_logit"].new_full((1, 1), self.targets.width),
        }

    def merge(self, shards: Stats) -> Stats:
        max_logit = shards["max_logit"].amax(0)
        below = shards["max_logit"] - max_logit
        sums = shards["sum_exp"] * below.exp()
        stats = {
            "max_logit": max_logit,
            "argmax": shards["argmax"].masked_fill(below < 0, torch.inf).amin(0),
            "sum_exp": sums.sum(0),
            "target_logit": shards["target_logit"].sum(0),
        }
        if self.targets.off:
            shift = shards["width"] * below[:, : self._supervised]
            stats["shifted_sum"] = (shards["shifted_sum"] + shift).sum(0)
        if self.views == 2:
            stats.update(ViewsDivergence.merge(shards, below, sums / stats["sum_exp"]))
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        terms, live = self.terms, self.targets.live
        values = sum_over_views(self._cross_entropies(stats), live)
        loss = scaled(values["loss"], self._share)
        if self.teachers:
            kl = stats["teacher_kl"].clamp(min=0)
            kl = values["teacher_kl"] = kl if live is None else kl.where(live, 0)
            weight = terms.teacher_weight * terms.temperature**2
            loss = loss.add(kl, alpha=weight) if weight else loss
        if self.views == 2:
            kl = values["kl"] = stats["kl"].clamp(min=0)
            loss = loss.add(kl, alpha=terms.kl_weight) if terms.kl_weight else loss
        return {**values, "loss": loss}

    def _cross_entropies(self, stats: Stats) -> Stats:
        targets, views = self.targets, slice(self._supervised)
        max_logit, log_sum = stats["max_logit"][views], stats["sum_exp"][views].log()
        below = max_logit - stats["target_logit"]
        loss = log_sum.add(below, alpha=targets.on - targets.off)
        if targets.off:
            loss.sub_(stats["shifted_sum"], alpha=targets.off)
        if targets.z_loss:
            loss.add_((max_logit + log_sum).square_(), alpha=targets.z_loss)
        correct = stats["argmax"][views] == targets.classes
        return {"loss": loss, "nll": below.add_(log_sum), "correct": correct}


def scaled(loss: Tensor, weight: float) -> Tensor:
    """With a weight of 0, even an infinite loss adds nothing."""
    if weight == 1:
        return loss
    return loss * weight if weight else torch.zeros_like(loss)


def sum_over_views(per_view: Stats, live: Tensor | None) -> Stats:
    """From `[views, rows]` to `[rows]`. Drop-worst ranks by `first_loss`, the first view's."""
    if live is not None:
        per_view = {**per_view, **{key: per_view[key].where(live, 0) for key in ("loss", "nll")}}
    values = {name: x[0] if len(x) == 1 else x.sum(0) for name, x in per_view.items()}
    return {**values, "first_loss": per_view["loss"][0]} if len(per_view["loss"]) else values

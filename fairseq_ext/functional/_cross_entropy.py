"""Label-smoothed cross-entropy, from logits or straight from hidden states."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from . import _triton
from ._engine import (
    Head,
    LogitBounds,
    LossOutput,
    Objective,
    Options,
    Stats,
    Targets,
    accumulation_dtype,
    row_maximum,
    token_loss,
)
from ._log_probs import LOG_PROBS, LogProbs, head_of, score_log_probs
from ._parallel import VocabShard


def sum_exp_of(probabilities: Tensor, argmax: Tensor) -> Tensor:
    """The sum of exp(logit - max) is the reciprocal of the highest probability."""
    return probabilities.gather(-1, argmax[..., None]).squeeze(-1).reciprocal_()


class CrossEntropy(Objective):
    """`weight` times the cross-entropy, summed over the first `scored` views.

    Statistics, per view: `max_logit`, its `argmax`, and `sum_exp`, the sum of exp(logit - max).
    Per scored view: `target_logit`, and with smoothing `shifted_sum`, the sum of (logit - max).
    """

    has_kernel: ClassVar[bool] = True

    def __init__(self, targets: Targets, scored: int = 1, weight: float = 1.0) -> None:
        self.targets, self.scored, self.weight = targets, scored, weight

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = saved_stats or self.measure_logits(logits, rows)
        probabilities = self.softmax(logits, stats)
        if upstream is not None:
            if self.targets.z_loss:
                probabilities.mul_(self.softmax_factor(stats, rows)[..., None])
            self.write_gradient(probabilities, logits, rows, upstream)
        return stats

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = saved_stats or _triton.measure_softmax(tile, self.targets, rows, self.scored)
        if upstream is not None:
            _triton.cross_entropy_gradient(tile, self.targets, rows, stats, upstream)
        return stats

    def gradient_bound(self, logits: LogitBounds) -> float | Tensor:
        z_loss = self.targets.z_loss
        return self.weight * (1 + 2 * z_loss * logits.log_normalizer if z_loss else 1)

    def _columns(self, rows: slice) -> Tensor:
        return self.targets.columns[None, rows, None].expand(self.scored, -1, -1)

    def measure_logits(self, logits: Tensor, rows: slice) -> Stats:
        """The statistics that need no exponential."""
        max_logit, argmax = row_maximum(logits)
        max_logit = max_logit.to(accumulation_dtype(logits.dtype))
        if self.targets.sharded:
            # A shard whose logits are all -inf must give a sum of 0, not NaN.
            max_logit.clamp_(min=torch.finfo(max_logit.dtype).min)
        scored, top = logits[: self.scored, :, : self.targets.width], max_logit[: self.scored]
        target_logit = scored.gather(-1, self._columns(rows)).squeeze(-1)
        stats = {"max_logit": max_logit, "argmax": argmax, "target_logit": target_logit}
        if self.targets.off and scored.dtype == top.dtype:
            stats["shifted_sum"] = (scored - top[..., None]).sum(-1)
        elif self.targets.off:
            # Half-precision logits lose nothing that matters by being added up unshifted.
            total = scored.sum(-1, dtype=top.dtype)
            stats["shifted_sum"] = total.sub_(top, alpha=self.targets.width)
        return stats

    def softmax(self, logits: Tensor, stats: Stats) -> Tensor:
        """The probabilities in at least fp32, as a new tensor. Measures `sum_exp` if need be."""
        if self.targets.sharded:
            exponentials = (logits - stats["max_logit"][..., None]).exp_()
            if "sum_exp" not in stats:
                stats["sum_exp"] = exponentials.sum(-1)
            return exponentials.div_(stats["sum_exp"].clamp(min=1)[..., None])
        # One pass where subtracting, exponentiating, summing and dividing would be four.
        probabilities = logits.softmax(-1, dtype=stats["max_logit"].dtype)
        if "sum_exp" not in stats:
            stats["sum_exp"] = sum_exp_of(probabilities, stats["argmax"])
        return probabilities

    def softmax_factor(self, stats: Stats, rows: slice) -> Tensor:
        """The factor of the probabilities in the gradient, `[scored, rows]`."""
        log_normalizer = (stats["max_logit"] + stats["sum_exp"].log())[: self.scored]
        factor = log_normalizer.mul_(2 * self.targets.z_loss * self.weight).add_(self.weight)
        return factor if self.targets.live is None else factor.mul_(self.targets.live[rows])

    def write_gradient(self, gradient: Tensor, out: Tensor, rows: slice, upstream: Tensor) -> None:
        """Take the target distribution from the scored views' `gradient`, and scale it into `out`.

        It is rounded to the dtype of `out` only at the end, since p - 1 cancels.
        """
        targets, scale = self.targets, upstream[:, None]
        step = gradient.new_full((1, 1, 1), self.weight * (targets.off - targets.on))
        step = step if targets.owned is None else step * targets.owned[rows, None]
        gradient.scatter_add_(-1, self._columns(rows), step.expand(*gradient.shape[:2], 1))
        if not targets.off:
            torch.mul(gradient, scale, out=out)
            return
        offset = scale * (-self.weight * targets.off)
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
        stats = {
            "max_logit": max_logit,
            "argmax": shards["argmax"].masked_fill(below < 0, torch.inf).amin(0),
            "sum_exp": (shards["sum_exp"] * below.exp()).sum(0),
            "target_logit": shards["target_logit"].sum(0),
        }
        if self.targets.off:
            shift = shards["width"] * below[:, : self.scored]
            stats["shifted_sum"] = (shards["shifted_sum"] + shift).sum(0)
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        targets = self.targets
        max_logit, log_sum = (
            stats["max_logit"][: self.scored],
            stats["sum_exp"][: self.scored].log(),
        )
        below = max_logit - stats["target_logit"]
        loss = log_sum.add(below, alpha=targets.on - targets.off)
        if targets.off:
            loss.sub_(stats["shifted_sum"], alpha=targets.off)
        if targets.z_loss:
            loss.add_((max_logit + log_sum).square_(), alpha=targets.z_loss)
        values = {
            "loss": loss,
            "nll": below.add_(log_sum),
            "correct": stats["argmax"][: self.scored] == targets.classes,
        }
        if targets.live is not None:
            values.update({name: values[name].where(targets.live, 0) for name in ("loss", "nll")})
        return {name: x[0] if self.scored == 1 else x.sum(0) for name, x in values.items()}


def head_cross_entropy(head: Head, target: Tensor, options: Options) -> LossOutput:
    name = "logits" if head.weight is None else "hidden"
    return LossOutput(**token_loss(CrossEntropy, head, [name], target, options))


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    shard: VocabShard | None = None,
    backend: str = "auto",
    tile_rows: int | None = None,
) -> LossOutput:
    """Label-smoothed cross-entropy (Szegedy et al., 2016), with NLL and accuracy in one pass.

    Per position the loss is `-Σ t log softmax(logits) + z_loss * logsumexp(logits)²`, where t is
    the smoothed target. The only tensor of the logits' size that it makes is their gradient.

    Args:
        logits: `[..., V]`. Classes come last, unlike in `torch.nn.functional.cross_entropy`.
        target: `[...]`, class indices.
        label_smoothing: the mass ε taken from the target.
        smooth_over: `"all"` gives ε/V to every class, as PyTorch does. `"others"` gives
            ε/(V - 1) to each other class, as fairseq does.
        z_loss: the weight of the squared log-normaliser (Chowdhery et al., 2022).
        ignore_index: positions with this target add nothing and cost nothing.
        reduction: `"mean"` over the positions that count (0 if none does), `"sum"` or `"none"`.
        shard: this rank's part of the vocabulary, if `logits` is only a slice. Every rank of
            its group passes the same `target` (and `hidden`) and gets the whole loss. A DTensor
            that is sharded over the vocabulary needs no `shard`.
        backend: `"torch"` or `"triton"`, for the arithmetic on a tile. `"auto"` is Triton on
            a CUDA device where the kernels pass a check at first use, and else PyTorch.
        tile_rows: positions per tile. The default suits the device and the vocabulary.

    >>> import torch
    >>> logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
    >>> cross_entropy(logits, target, label_smoothing=0.1, smooth_over="others").loss
    tensor(0.3618)
    """
    options = Options(
        label_smoothing, smooth_over, z_loss, ignore_index, reduction, shard, backend, tile_rows
    )
    return head_cross_entropy(Head((logits,)), target, options)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor | LogProbs | None,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    shard: VocabShard | None = None,
    backend: str = "auto",
    tile_rows: int | None = None,
) -> LossOutput:
    """`cross_entropy(F.linear(hidden, weight, bias), target, ...)` without the logits matrix.

    Args:
        hidden: `[..., D]`.
        weight: `[V, D]`, or this rank's rows of it with `shard`. With None, `hidden` holds logits.
            With `LOG_PROBS`, it holds log-probabilities, which are scored as they are.
        target: `[...]`, class indices.
        bias: `[V]`, sliced like `weight`.

    The other options are those of `cross_entropy`.

    >>> import torch
    >>> out = linear_cross_entropy(torch.ones(3, 8), torch.zeros(4, 8), torch.tensor([0, 2, -100]))
    >>> out.loss.exp().round(), out.correct, out.count
    (tensor(4.), tensor(1), tensor(2))
    """
    options = Options(
        label_smoothing, smooth_over, z_loss, ignore_index, reduction, shard, backend, tile_rows
    )
    head = head_of((hidden,), weight, bias)
    if weight is LOG_PROBS:
        return score_log_probs(hidden, target, options)
    return head_cross_entropy(head, target, options)

"""Connectionist temporal classification (Graves et al., 2006), with no frames × vocabulary matrix.

Every alignment has one class per frame, so a frame's normaliser does not change which are likely.
torch aligns each utterance on the logits of its own labels alone. With γ the share of the
alignments that have a class at a frame, the gradient of the logits is then softmax - γ, which the
tiles make as they would a cross-entropy's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _triton
from ._engine import (
    BACKENDS,
    LOG_PROBS,
    REDUCTIONS,
    LogitBounds,
    LogProbs,
    Objective,
    Projection,
    Stats,
    accumulation_dtype,
    check_choice,
    check_projection,
    check_range,
    checked_weights,
    not_compiled,
    projection_of,
    row_maximum,
    sum_exp_of,
    tiled_loss,
    without_autocast,
)
from ._host import to_device

Lengths = Tensor | Sequence[int]


@dataclass(frozen=True)
class CtcOutput:
    """A CTC loss, and what it was made of.

    Attributes:
        loss: differentiable and reduced as asked; fp32 for half-precision input.
        nll: `[B]`, each utterance's loss in nats, detached and unweighted.
        too_short: `[B]` on the CPU; which utterances have too few frames for their labels.
    """

    loss: Tensor
    nll: Tensor
    too_short: Tensor


@dataclass(frozen=True)
class _Batch:
    """On the host. `labels` is `[B, U]`, and has the blank past each utterance's end."""

    labels: Tensor
    frames: Tensor
    sizes: Tensor

    def live(self, length: int) -> Tensor:
        return torch.arange(length, device="cpu") < self.frames[:, None]

    def repeats(self) -> Tensor:
        """Which labels equal the one before, so that a blank must come between them."""
        place = torch.arange(self.labels.shape[1], device="cpu")
        same = self.labels == self.labels.roll(1, 1)
        return same & (place > 0) & (place < self.sizes[:, None])

    def nll(self, log_probs: Tensor, blank: int) -> Tensor:
        # cuDNN's has rules of its own for lengths and blanks, which int64 labels keep it from.
        return F.ctc_loss(
            log_probs.transpose(0, 1),
            to_device(self.labels, log_probs.device),
            self.frames,
            self.sizes,
            blank,
            reduction="none",
        )


def _checked_lengths(name: str, lengths: Lengths, count: int, most: int) -> Tensor:
    given = lengths.cpu() if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    if given.shape != (count,) or (count and given.is_floating_point()):
        raise ValueError(
            f"{name} must hold {count} integers, one per utterance, got {given.dtype} of shape "
            f"{tuple(given.shape)}"
        )
    if stray := given[(given < 0) | (given > most)].tolist():
        raise ValueError(f"{name} must be in [0, {most}], got {stray[0]}")
    return given.long()


def _checked_batch(
    projection: Projection, target: Tensor, frames: Lengths, sizes: Lengths, blank: int
) -> _Batch:
    check_projection(projection, ["hidden"])
    hidden, classes = projection.views[0], projection.width
    if hidden.dim() != 3 or target.dim() != 2 or len(target) != len(hidden):
        raise ValueError(
            "hidden must be [B, T, D] and target [B, U], both with the batch first, got "
            f"{tuple(hidden.shape)} and {tuple(target.shape)}"
        )
    if target.is_floating_point():
        raise ValueError(f"target must hold integer class indices, got {target.dtype}")
    check_range("blank", blank, 0, classes - 1)
    frames = _checked_lengths("input_lengths", frames, len(hidden), hidden.shape[1])
    sizes = _checked_lengths("target_lengths", sizes, len(hidden), target.shape[1])
    # One more column, since torch refuses a target that has none.
    labels = F.pad(target.cpu().long(), (0, 1))
    labels[torch.arange(labels.shape[1], device="cpu") >= sizes[:, None]] = blank
    if stray := labels[(labels < 0) | (labels >= classes)].tolist():
        raise ValueError(f"target {stray[0]} is out of range for a vocabulary of {classes}")
    return _Batch(labels, frames, sizes)


def _align(
    projection: Projection, batch: _Batch, classes: Tensor, columns: Tensor, occupancies: bool
) -> tuple[Tensor, Tensor | None]:
    """Each utterance's loss if its best own class had probability 1 at every frame, and γ.

    `classes` are the own ones, `[B, 1 + U]`: the blank, and then the labels. `columns` has the
    first place of each. Every place of a class gets that class's whole γ.
    """
    assert projection.weight is not None
    dtype, wide = projection.logit_dtype(), accumulation_dtype(projection.logit_dtype())
    hidden, rows = projection.views[0].to(dtype), projection.weight[classes].to(dtype)
    with without_autocast(hidden.device):
        if projection.bias is None:
            logits = torch.bmm(hidden, rows.mT)
        else:
            logits = torch.baddbmm(projection.bias[classes].to(dtype)[:, None], hidden, rows.mT)
        scores = logits.to(wide)
        scores -= scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(wide).min)
        with torch.set_grad_enabled(occupancies):
            scores.requires_grad_(occupancies)
            nll = replace(batch, labels=columns[:, 1:]).nll(scores, 0)
            if not occupancies:
                return nll, None
            (gradient,) = torch.autograd.grad(nll, scores, torch.ones_like(nll))
        # What torch returns is exp(scores) - γ, which is the gradient only behind a log-softmax.
        shares = (scores.exp() - gradient).masked_fill_(scores == -torch.inf, 0)
        shares.div_(shares.sum(-1, keepdim=True))
        return nll.detach(), shares.gather(-1, columns[:, None].expand_as(shares))


def _first_places(classes: Tensor) -> Tensor:
    ordered, places = classes.sort(stable=True)
    return places.gather(1, torch.searchsorted(ordered, classes))


class _Frames(Objective):
    """Per frame, -log of the probability of its best own class, with CTC's gradient.

    At the own classes, p - γ is taken before any rounding: they nearly cancel in a good model.
    """

    has_kernel: ClassVar[bool] = True

    def __init__(self, classes: Tensor, utterance: Tensor, shares: Tensor | None) -> None:
        self._classes, self._utterance, self._shares = classes, utterance, shares

    def _less_shares(self, probabilities: Tensor, rows: slice) -> Tensor:
        # The kernels' first check asks for a gradient in validation too.
        return probabilities if self._shares is None else probabilities.sub_(self._shares[rows])

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        own, wide = self._classes[self._utterance[rows]], accumulation_dtype(logits.dtype)
        probabilities, stats = logits[0].softmax(-1, dtype=wide), saved_stats
        if stats is None:
            highest, argmax = row_maximum(logits[0])
            below = highest.to(wide) - logits[0].gather(1, own).amax(1)
            stats = {"loss": below.add_(sum_exp_of(probabilities, argmax).log_())}
        if upstream is not None:
            probabilities.scatter_(1, own, self._less_shares(probabilities.gather(1, own), rows))
            torch.mul(probabilities, upstream[:, None], out=logits[0])
        return stats

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        own, kernels = self._classes[self._utterance[rows]], _triton.Kernels()
        own_logits, stats = tile[0].gather(1, own), saved_stats
        if stats is None:
            # The kernels want a target. Any column does, since it gets no weight.
            stats = kernels.measure(tile, tile.shape[-1], own.new_zeros(len(own)))
            stats = {name: stats[name][0] for name in ("max_logit", "sum_exp", "argmax")}
            stats["loss"] = (stats["max_logit"] - own_logits.amax(1)).add_(stats["sum_exp"].log())
        if upstream is not None:
            kernels.write_gradient(tile, stats, upstream, stats["argmax"], 0, (0, 0, 0), (1, 0, 0))
            at_own = (own_logits - stats["max_logit"][:, None]).exp_()
            at_own = self._less_shares(at_own.div_(stats["sum_exp"][:, None]), rows)
            tile[0].scatter_(1, own, torch.mul(at_own, upstream[:, None], out=own_logits))
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        return {"loss": stats["loss"].clone(), "per_frame": stats["loss"]}

    def gradient_bound(self, logits: LogitBounds) -> float:
        return 1


def _zeroed(nll: Tensor, zero_infinity: bool, weights: Tensor | None) -> Tensor:
    """The utterances that cannot be aligned and must add nothing, since inf × 0 is NaN."""
    return nll.isinf() & (zero_infinity if zero_infinity or weights is None else weights == 0)


class _TrueGradient(torch.autograd.Function):
    """Hands log-probabilities to torch's CTC, whose gradient is exp(them) - γ, and makes that -γ.

    Its second result is zeros. Added to the losses, they bring each utterance's upstream gradient.
    """

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(log_probs, live)
        return log_probs.view_as(log_probs), log_probs.new_zeros(len(log_probs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, upstream: Tensor) -> tuple[Tensor, None]:
        log_probs, live = ctx.saved_tensors
        upstream = upstream[:, None, None]
        excess = log_probs.exp().mul_(upstream)
        # torch gives NaN for an impossible class, and for all of an utterance with no alignment.
        nothing = (log_probs == -torch.inf).logical_or_(~live[..., None] | (upstream == 0))
        return torch.sub(gradient, excess, out=excess).masked_fill_(nothing, 0), None


def _tiled(
    projection: Projection,
    batch: _Batch,
    blank: int,
    zero_infinity: bool,
    weights: Tensor | None,
    *,
    summed: bool,
    backend: str,
    tile_rows: int | None,
) -> tuple[Tensor, Tensor]:
    hidden = projection.views[0]
    count, length, device = len(hidden), hidden.shape[1], hidden.device
    own = F.pad(batch.labels, (1, 0), value=blank)
    classes, columns = to_device(torch.stack([own, _first_places(own)]), device)
    live = batch.live(length).flatten().nonzero().squeeze(1)
    index, utterance = to_device(torch.stack([live, live // length]), device)
    trained = any(x is not None and x.requires_grad for x in projection.tensors)
    occupancies = trained and torch.is_grad_enabled()
    # An enclosing checkpoint must not take the alignment's short-lived graph for part of its own.
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        aligned, shares = _align(projection, batch, classes, columns, occupancies)
    zeroed = _zeroed(aligned, zero_infinity, weights)
    aligned = aligned.masked_fill(zeroed, 0)
    weights = (~zeroed).to(aligned.dtype) if weights is None else weights.masked_fill(zeroed, 0)
    if shares is not None:
        shares = shares.masked_fill_(zeroed[:, None, None], 0).flatten(0, 1)[index]
    frames = _Frames(classes, utterance, shares)
    loss, report = tiled_loss(
        frames,
        projection,
        index,
        weights=weights[utterance],
        summed=summed,
        backend=backend,
        tile_rows=tile_rows,
    )

    def per_utterance(values: Tensor) -> Tensor:
        return values.new_zeros(count * length).index_copy(0, index, values).view(count, -1).sum(1)

    nll = aligned + per_utterance(report["per_frame"]).masked_fill_(zeroed, 0)
    aligned = aligned * weights
    return loss + aligned.sum() if summed else per_utterance(loss) + aligned, nll


@not_compiled
def linear_ctc_loss(
    hidden: Tensor,
    weight: Tensor | LogProbs | None,
    target: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    bias: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    utterance_weight: Tensor | None = None,
    backend: str = "auto",
    tile_rows: int | None = None,
) -> CtcOutput:
    """`F.ctc_loss` of the log-softmax of `F.linear(hidden, weight, bias)`, without those logits.

    Args:
        hidden: `[B, T, D]`. The batch comes first, unlike in `F.ctc_loss`.
        weight: `[V, D]`. With None `hidden` holds logits, and with `LOG_PROBS` log-probabilities.
        target: `[B, U]`. What follows an utterance's labels is never read.
        input_lengths: each utterance's frames. Those past them cost nothing.
        target_lengths: each utterance's labels.
        reduction: `"mean"` over the utterances of the loss per label, as in torch; `"sum"` or
            `"none"`.
        zero_infinity: an utterance that cannot be aligned adds 0, and not inf.
        utterance_weight: `[B]`, a factor of each utterance's loss. It gets no gradient. With 0, an
            utterance adds nothing even if it cannot be aligned.
        backend: as in `cross_entropy`, for the tiles.

    `target` and the lengths are read on the host, so giving them on the CPU spares a wait.

    >>> import torch
    >>> hidden, weight, target = torch.ones(1, 2, 8), torch.zeros(2, 8), torch.tensor([[1]])
    >>> linear_ctc_loss(hidden, weight, target, [2], [1]).loss.neg().exp()  # 3 of 4 paths
    tensor(0.7500)
    """
    check_choice("reduction", reduction, REDUCTIONS)
    check_choice("backend", backend, BACKENDS)
    if tile_rows is not None:
        check_range("tile_rows", tile_rows, 1)
    projection = projection_of([hidden], weight, bias)
    batch = _checked_batch(projection, target, input_lengths, target_lengths, blank)
    too_short = batch.sizes + batch.repeats().sum(1) > batch.frames
    wide, summed = accumulation_dtype(hidden.dtype), reduction != "none"
    weights = checked_weights("utterance_weight", utterance_weight, hidden.shape[:1], hidden)
    if reduction == "mean":
        share = 1 / (batch.sizes.clamp(min=1).to(wide) * len(hidden))
        share = to_device(share, hidden.device)
        weights = share if weights is None else weights * share
    if not hidden.shape[:2].numel():
        # torch refuses these. An utterance with no frames can only be empty.
        nll = to_device(torch.where(too_short, torch.inf, 0).to(wide), hidden.device)
        nll = nll + sum(x.flatten()[:0].sum() for x in projection.tensors if x is not None)
    elif projection.weight is not None:
        loss, nll = _tiled(
            projection,
            batch,
            blank,
            zero_infinity,
            weights,
            summed=summed,
            backend=backend,
            tile_rows=tile_rows,
        )
        return CtcOutput(loss, nll, too_short)
    else:
        log_probs = hidden.to(wide) if weight is LOG_PROBS else hidden.log_softmax(-1, dtype=wide)
        live = to_device(batch.live(hidden.shape[1]), hidden.device)
        log_probs, zeros = _TrueGradient.apply(log_probs, live)
        nll = batch.nll(log_probs, blank) + zeros
    nll = nll.masked_fill(_zeroed(nll, zero_infinity, weights), 0)
    loss = nll if weights is None else nll * weights
    return CtcOutput(loss.sum() if summed else loss, nll.detach(), too_short)

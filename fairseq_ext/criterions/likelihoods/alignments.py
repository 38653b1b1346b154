"""The CTC loss of every view and layer as one batch, since each call waits for a GPU."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...functional import linear_ctc_loss, to_device
from .._batch import Alignments, Batch, FusedLoss, Total


class Aligned(NamedTuple):
    """`nll`, the mean of the views, and `too_short` are for each clip, at the last layer."""

    loss: Tensor
    nll: Tensor
    too_short: Tensor
    totals: dict[str, Total]


def align(
    batch: Batch,
    losses: Mapping[str, FusedLoss],
    labels: tuple[Tensor, Tensor],
    *,
    weight: float,
    factor: float,
    backend: str,
    blank: int = 0,
    zero_infinity: bool = True,
) -> Aligned:
    """`factor` times the `Alignments` among `losses`, and `weight` times the heads' own."""
    head, (target, sizes) = batch.ctc_heads[0], labels
    theirs = {name: loss for name, loss in losses.items() if isinstance(loss, Alignments)}
    own = Alignments([x.features for x in batch.ctc_heads], weight * batch.plan.last_layer_share)
    groups = [own, *theirs.values()]
    parts = [features for group in groups for features in group.features]
    shares = torch.tensor([factor * x.weight for x in groups for _ in x.features], device="cpu")
    shares = to_device(shares, parts[0].device)[:, None].expand(-1, len(sizes))
    shares = shares if batch.sentence_weights is None else shares * batch.sentence_weights
    result = linear_ctc_loss(
        torch.cat(parts) if len(parts) > 1 else parts[0],
        head.weight,
        torch.cat([target] * len(parts)),
        head.lengths.repeat(len(parts)),
        sizes.repeat(len(parts)),
        bias=head.bias,
        blank=blank,
        reduction=batch.reduction,
        zero_infinity=zero_infinity,
        utterance_weight=shares.flatten(),
        backend=backend,
    )
    counts = [len(group.features) for group in groups]
    (last, *nll), (_, *weights) = result.nll.view_as(shares).split(counts), shares.split(counts)
    totals = [Total((x * w).sum(), x.sum()) for x, w in zip(nll, weights, strict=True)]
    loss = result.loss.view_as(shares).sum(0) if result.loss.dim() else result.loss
    short = result.too_short[: len(sizes)]
    return Aligned(loss, last.mean(0), short, dict(zip(theirs, totals, strict=True)))

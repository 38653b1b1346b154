"""Label-smoothed cross-entropy, from logits or straight from hidden states."""

from __future__ import annotations

from torch import Tensor

from ._engine import LogProbs
from ._objective import linear_objective
from ._outputs import LossOutput
from ._parallel import VocabShard


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    smooth_over: str = "all",
    z_loss: float = 0.0,
    ignore_index: int = -100,
    position_weight: Tensor | None = None,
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
        position_weight: `[...]`, or 1 in place of any size: a factor of each position's loss. It
            gets no gradient, and changes neither the other results nor what `"mean"` divides by.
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
    return linear_cross_entropy(
        logits,
        None,
        target,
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
    position_weight: Tensor | None = None,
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
    out = linear_objective(
        [hidden],
        weight,
        target,
        bias=bias,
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
    return LossOutput(out.loss, out.nll, out.correct, out.count)

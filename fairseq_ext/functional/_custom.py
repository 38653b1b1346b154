"""Any per-position loss, written in plain PyTorch and differentiated by autograd, tile by tile."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ._engine import LogProbs, Rows, not_compiled
from ._objective import linear_objective
from ._outputs import LossOutput


class _OfRows:
    """It is new in each call, so `stands_for` says which function has been tried already."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.stands_for, self.__name__ = function, "the function given to linear_loss"

    def __call__(self, rows: Rows) -> Tensor:
        return self.stands_for(rows.logits, rows.target)


@not_compiled
def linear_loss(
    function: Callable[[Tensor, Tensor], Tensor],
    hidden: Tensor,
    weight: Tensor | LogProbs | None,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    position_weight: Tensor | None = None,
    reduction: str = "mean",
    tile_rows: int | None = None,
) -> LossOutput:
    """`function(F.linear(hidden, weight, bias), target)`, reduced, without the logits matrix.

    Args:
        function: takes `[n, V]` logits in at least fp32 and their `[n]` targets, none of them
            ignored, and returns `[n]` losses. The rules of a `RowLoss` hold for it.

    The other arguments are those of `linear_cross_entropy`. `nll` and `correct` describe the
    logits, whatever the loss.

    >>> import torch
    >>> def brier(logits, target):
    ...     wanted = torch.nn.functional.one_hot(target, logits.shape[-1])
    ...     return (logits.softmax(-1) - wanted).square().sum(-1)
    >>> linear_loss(brier, torch.ones(3, 8), torch.zeros(4, 8), torch.tensor([0, 2, -100])).loss
    tensor(0.7500)
    """
    out = linear_objective(
        [hidden],
        weight,
        target,
        bias=bias,
        token_loss=_OfRows(function),
        ignore_index=ignore_index,
        position_weight=position_weight,
        reduction=reduction,
        tile_rows=tile_rows,
    )
    return LossOutput(out.loss, out.nll, out.correct, out.count)

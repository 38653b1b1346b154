"""Any per-position loss, written in plain PyTorch and differentiated by autograd, tile by tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ._engine import (
    LOG_PROBS,
    LogitBounds,
    LogProbs,
    LossOutput,
    Options,
    SoftmaxObjective,
    Stats,
    Targets,
    locate,
    not_compiled,
    projection_of,
    reduce,
    score,
)

PerPosition = Callable[[Tensor, Tensor], Tensor]


def _random_states(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


class Custom(SoftmaxObjective):
    """The user's loss, beside the cross-entropy's statistics for `nll` and `correct`."""

    has_kernel: ClassVar[bool] = False

    def __init__(
        self, targets: Targets, function: PerPosition, dtype: torch.dtype, normalized: bool
    ) -> None:
        super().__init__(targets)
        self.function, self.normalized = function, normalized
        self.dtype = torch.promote_types(dtype, torch.float32)
        self._refuse_what_tiles_would_get_wrong()

    def _refuse_what_tiles_would_get_wrong(self) -> None:
        classes = self.targets.classes[:1]
        logits = classes.new_zeros((len(classes), self.targets.width), dtype=self.dtype)
        before = _random_states(classes.device)
        if self._losses(logits, classes).requires_grad:
            raise ValueError(
                "the function given to linear_loss uses a tensor that requires a gradient, which "
                "it would not get; fold it into hidden, weight or bias, or detach it"
            )
        if not all(map(torch.equal, before, _random_states(classes.device))):
            raise ValueError(
                "the function given to linear_loss draws random numbers, but the backward pass may "
                "call it again; make it a function of its arguments alone"
            )

    def _losses(self, logits: Tensor, classes: Tensor) -> Tensor:
        losses = self.function(logits, classes)
        if not isinstance(losses, Tensor) or losses.shape != classes.shape:
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                "the function given to linear_loss must return one loss per position, of shape "
                f'{tuple(classes.shape)}, got {found}; use reduction="none" inside it'
            )
        return losses.to(self.dtype)

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        stats = saved_stats or super().process(logits, rows, None, None)
        own = logits[0, :, : self.targets.width]
        leaf = own.detach().requires_grad_(upstream is not None)
        # An enclosing checkpoint must not take this short-lived graph for part of its own.
        keep_as_is = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.set_grad_enabled(upstream is not None), keep_as_is:
            # A copy, which the function may change.
            losses = self._losses(leaf.to(self.dtype, copy=True), self.targets.classes[rows])
        if upstream is not None and losses.requires_grad:
            own.copy_(torch.autograd.grad(losses, leaf, upstream)[0])
        elif upstream is not None:
            own.zero_()
        return {**stats, "loss": losses.detach()}

    def gradient_bound(self, logits: LogitBounds) -> None:  # type: ignore[override]
        return None

    def evaluate(self, stats: Stats) -> Stats:
        values = {**super().evaluate(stats), "loss": stats["loss"].clone()}
        if self.normalized:
            values["nll"] = -stats["target_logit"][0].to(self.dtype)
        return values


@not_compiled
def linear_loss(
    function: PerPosition,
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
            ignored, and returns `[n]` losses. It is called on a few positions at a time, and
            perhaps twice, so each loss must depend on its own row alone. It may not draw random
            numbers, nor use another tensor that needs a gradient.

    The other arguments are those of `linear_cross_entropy`. `nll` and `correct` describe the
    logits, whatever the loss.

    >>> import torch
    >>> def brier(logits, target):
    ...     wanted = torch.nn.functional.one_hot(target, logits.shape[-1])
    ...     return (logits.softmax(-1) - wanted).square().sum(-1)
    >>> linear_loss(brier, torch.ones(3, 8), torch.zeros(4, 8), torch.tensor([0, 2, -100])).loss
    tensor(0.7500)
    """
    options = Options(
        ignore_index=ignore_index,
        reduction=reduction,
        tile_rows=tile_rows,
        position_weight=position_weight,
    )
    projection = projection_of([hidden], weight, bias)
    projection, positions = locate(projection, ["hidden"], target, options)
    objective = Custom(positions.targets, function, hidden.dtype, normalized=weight is LOG_PROBS)
    values = score(objective, projection, positions, options)
    return LossOutput(**reduce(values, positions, reduction))

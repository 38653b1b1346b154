"""Contrastive losses whose negatives come from all ranks, in memory linear in the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _triton
from ._engine import (
    BACKENDS,
    REDUCTIONS,
    LogitBounds,
    Objective,
    Projection,
    SoftmaxObjective,
    Stats,
    Targets,
    accumulation_dtype,
    check_choice,
    check_projection,
    not_compiled,
    row_maximum,
    tiled_loss,
)
from ._parallel import (
    Group,
    all_gather,
    all_reduce,
    gather_rows,
    integers,
    raise_if_any_failed,
    rank_in,
    with_value,
    world_size,
)


@dataclass(frozen=True)
class ContrastiveOutput:
    """A loss, and detached counts over this rank's rows.

    Attributes:
        loss: differentiable and reduced as asked.
        correct_a_to_b: how many a-rows score their own b-row highest.
        correct_b_to_a: the reverse.
        count: how many rows there are.
    """

    loss: Tensor
    correct_a_to_b: Tensor
    correct_b_to_a: Tensor
    count: Tensor


@dataclass(frozen=True)
class Matches:
    """`columns` holds each row's match. Candidates with equal `ids` are duplicates."""

    columns: Tensor
    candidates: int
    ids: Tensor | None

    def hide_duplicates(self, logits: Tensor, rows: slice) -> None:
        if self.ids is not None:
            columns = self.columns[rows, None]
            duplicate = (self.ids[columns] == self.ids).scatter_(1, columns, False)
            logits[..., : self.candidates].masked_fill_(duplicate, -torch.inf)


class SoftmaxOverPairs(SoftmaxObjective):
    def __init__(self, matches: Matches) -> None:
        super().__init__(Targets(matches.columns, matches.candidates))
        self.matches = matches

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        self.matches.hide_duplicates(logits, rows)
        return super().process(logits, rows, saved_stats, upstream)

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        self.matches.hide_duplicates(tile, rows)
        return super().launch(tile, rows, saved_stats, upstream)


class SigmoidOverPairs(Objective):
    """Σ softplus(-z × logit), with z = 1 for the match and -1 otherwise."""

    has_kernel: ClassVar[bool] = True

    def __init__(self, matches: Matches) -> None:
        self.matches = matches

    def process(
        self, logits: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        self.matches.hide_duplicates(logits, rows)
        match = self.matches.columns[rows, None]
        signed = logits[0].to(accumulation_dtype(logits.dtype), copy=True)
        signed.scatter_(1, match, -signed.gather(1, match))
        stats = saved_stats or {
            # Past 40, softplus equals its argument even in fp64.
            "loss": F.softplus(signed, threshold=40).sum(-1),
            "correct": row_maximum(logits[0])[1] == match[:, 0],
        }
        if upstream is not None:
            gradient = signed.sigmoid_()
            gradient.scatter_(1, match, -gradient.gather(1, match))
            torch.mul(gradient, upstream[:, None], out=logits[0])
        return stats

    def launch(
        self, tile: Tensor, rows: slice, saved_stats: Stats | None, upstream: Tensor | None
    ) -> Stats:
        self.matches.hide_duplicates(tile, rows)
        match, stats = self.matches.columns[rows], saved_stats
        if stats is None:
            argmax = _triton.Kernels().measure(tile, self.matches.candidates, match)["argmax"]
            stats = {"loss": _triton.measure_sigmoid(tile, match), "correct": argmax[0] == match}
        if upstream is not None:
            _triton.write_sigmoid_gradient(tile, match, upstream)
        return stats

    def gradient_bound(self, logits: LogitBounds) -> float:
        return 1

    def evaluate(self, stats: Stats) -> Stats:
        return {**stats, "loss": stats["loss"].clone()}


def _scalar(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    dtype = accumulation_dtype(like.dtype)
    if isinstance(value, float | int):
        return like.new_full((), value, dtype=dtype)
    scalar = torch.as_tensor(value, dtype=dtype, device=like.device)
    if scalar.numel() != 1:
        raise ValueError(f"{name} must be one number, got shape {tuple(scalar.shape)}")
    return scalar.reshape(())


def _row_counts(a: Tensor, b: Tensor, pair_ids: Tensor | None, group: Group) -> list[int]:
    """Every rank's number of rows. Bad input on one rank raises on all."""
    problem = None
    try:
        check_projection(Projection((a, b)), ["a", "b"])
        if a.dim() != 2:
            raise ValueError(f"a and b must have shape [rows, dim], got {tuple(a.shape)}")
        if pair_ids is not None and (pair_ids.shape != (len(a),) or pair_ids.is_floating_point()):
            raise ValueError(
                f"pair_ids must be {len(a)} integers, got {pair_ids.dtype} of shape "
                f"{tuple(pair_ids.shape)}"
            )
    except ValueError as error:
        problem = error
    if problem is None and world_size(group) == 1:
        return [len(a)]  # with no wait for the device
    own = [-1, 0, 0] if problem else [*a.shape, pair_ids is not None]
    counts, dims, with_ids = all_gather(integers(own, a.device), group).T.tolist()
    raise_if_any_failed([count < 0 for count in counts], problem)
    if len(set(dims)) > 1:
        raise ValueError(f"a and b must have the same dim on every rank, got {dims}")
    if len(set(with_ids)) > 1:
        raise ValueError("give pair_ids on every rank or on none")
    return counts


class _Pairs:
    """This rank's rows among those of all ranks. The scale is folded into the a-side."""

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        logit_scale: float | Tensor,
        pair_ids: Tensor | None,
        group: Group,
        reduction: str,
        backend: str,
    ) -> None:
        check_choice("backend", backend, BACKENDS)
        check_choice("reduction", reduction, REDUCTIONS)
        self._counts = counts = _row_counts(a, b, pair_ids, group)
        self._group, self._reduction, self._backend = group, reduction, backend
        scale = _scalar("logit_scale", logit_scale, a)
        self.a, self.b = (a.to(scale.dtype) * scale).to(a.dtype), b
        self._index = torch.arange(len(a), device=a.device)
        ids = None if pair_ids is None else gather_rows(pair_ids.to(self._index), counts, group)
        self.matches = Matches(self._index + sum(counts[: rank_in(group)]), sum(counts), ids)

    def score(
        self, objective: Objective, queries: Tensor, candidates: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss of this rank's `queries` against all ranks' `candidates`, and the hits."""
        summed = self._reduction != "none"
        if not self.matches.candidates:
            nothing = (queries * candidates).sum(1, dtype=accumulation_dtype(queries.dtype))
            nothing = nothing if bias is None else nothing + bias
            return nothing.sum() if summed else nothing, self._index.sum()
        weight = gather_rows(candidates, self._counts, self._group)
        projection = Projection(
            (queries,), weight, None if bias is None else bias.expand(len(weight))
        )
        loss, report = tiled_loss(
            objective, projection, self._index, summed=summed, backend=self._backend
        )
        return loss, report["correct"].sum()

    def output(self, loss: Tensor, a_to_b: Tensor, b_to_a: Tensor) -> ContrastiveOutput:
        if self._reduction == "mean":
            total = all_reduce(loss.detach().clone(), [self._group])
            loss = with_value(loss, total) / max(1, self.matches.candidates)
        return ContrastiveOutput(loss, a_to_b, b_to_a, self._index.new_full((), len(self._index)))


@not_compiled
def contrastive_loss(
    a: Tensor,
    b: Tensor,
    *,
    logit_scale: float | Tensor,
    pair_ids: Tensor | None = None,
    group: Group = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> ContrastiveOutput:
    """CLIP's loss (Radford et al., 2021): the mean of the cross-entropies from a to b and b to a.

    Under `torch.distributed` every rank of `group` must call it, and its backward pass. Each rank
    gets its rows of the single-process gradients, so the gradients of shared parameters, such as
    the temperature, must be summed over the ranks, not averaged.

    Args:
        a: `[rows, dim]`, not normalised here. Ranks may have different numbers of rows, or none.
        b: `[rows, dim]`; row i matches row i of `a`.
        logit_scale: multiplies the dot products; the inverse of the temperature.
        pair_ids: `[rows]` integers. Pairs with the same id, on any rank, are not each other's
            negatives.
        group: the ranks that share negatives; by default all.
        reduction: `"mean"` gives every rank the mean over all ranks' rows. `"sum"` and `"none"`
            cover this rank's rows.
        backend: as in `cross_entropy`.

    >>> import torch
    >>> out = contrastive_loss(torch.eye(3), torch.eye(3), logit_scale=2.0)
    >>> out.loss, out.correct_a_to_b
    (tensor(0.2395), tensor(3))
    """
    pairs = _Pairs(a, b, logit_scale, pair_ids, group, reduction, backend)
    objective = SoftmaxOverPairs(pairs.matches)
    forward, a_to_b = pairs.score(objective, pairs.a, pairs.b)
    reverse, b_to_a = pairs.score(objective, pairs.b, pairs.a)
    return pairs.output((forward + reverse) / 2, a_to_b, b_to_a)


@not_compiled
def siglip_loss(
    a: Tensor,
    b: Tensor,
    *,
    logit_scale: float | Tensor,
    logit_bias: float | Tensor,
    pair_ids: Tensor | None = None,
    group: Group = None,
    reduction: str = "mean",
    backend: str = "auto",
) -> ContrastiveOutput:
    """SigLIP's loss (Zhai et al., 2023). The other arguments are those of `contrastive_loss`.

    An a-row's loss is `-Σ log σ(z (logit_scale a·b + logit_bias))` over all b-rows, with z = 1 for
    its match and -1 otherwise.

    >>> import torch
    >>> siglip_loss(torch.eye(2), torch.eye(2), logit_scale=2.0, logit_bias=-1.0).loss
    tensor(0.6265)
    """
    pairs = _Pairs(a, b, logit_scale, pair_ids, group, reduction, backend)
    objective = SigmoidOverPairs(pairs.matches)
    loss, a_to_b = pairs.score(objective, pairs.a, pairs.b, _scalar("logit_bias", logit_bias, a))
    with torch.no_grad():
        _, b_to_a = pairs.score(objective, pairs.b, pairs.a)
    return pairs.output(loss, a_to_b, b_to_a)

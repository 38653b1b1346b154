"""Collectives, some of them differentiable. Each does nothing in a group of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._host import to_device

Group = Any
"""A process group, None for all ranks, or `ALONE`."""

ALONE = object()


def world_size(group: Group) -> int:
    distributed = group is not ALONE and dist.is_available() and dist.is_initialized()
    return dist.get_world_size(group) if distributed else 1


def rank_in(group: Group) -> int:
    return dist.get_rank(group) if world_size(group) > 1 else 0


def raise_if_any_failed(failures: Sequence[int], problem: Exception | None) -> None:
    """`failures` has a flag for each rank, and `problem` is what this rank's own checks found."""
    if any(failures):
        raise problem or ValueError(f"rank {failures.index(1)} was given bad input; see its error")


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device."""
    return to_device(torch.tensor(values, dtype=torch.long, device="cpu"), device)


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Stack every rank's `tensor` along a new first dimension."""
    size = world_size(group)
    if size == 1:
        return tensor[None]
    gathered = tensor.new_empty((size, *tensor.shape))
    dist.all_gather(list(gathered), tensor.contiguous(), group=group)
    return gathered


def all_reduce(tensor: Tensor, groups: Sequence[Group]) -> Tensor:
    """The sum over all of `groups`, in at least fp32. It may overwrite `tensor`."""
    for group in groups:
        if world_size(group) > 1:
            tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
            dist.all_reduce(tensor, group=group)
    return tensor


def with_value(share: Tensor, total: Tensor) -> Tensor:
    """Equals `total`, and has the gradient of this rank's `share` of it."""
    return total.to(share.dtype) + (share - share.detach()).nan_to_num(0)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: Sequence[Group]) -> Tensor:
        ctx.groups = groups
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradient, ctx.groups), None


def replicated(tensor: Tensor, groups: Sequence[Group]) -> Tensor:
    """`tensor`, of which all ranks of `groups` have a copy: its gradient is the sum of theirs."""
    return _SumGradient.apply(tensor, groups)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Sequence[int], group: Group) -> Tensor:
        ctx.counts, ctx.group = counts, group
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = all_gather(padded, group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = all_reduce(gradient, [ctx.group])
        return total.split(ctx.counts)[rank_in(ctx.group)], None, None


def gather_rows(rows: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    """All ranks' rows, `counts[rank]` from each. The backward pass sums over the ranks."""
    return rows if len(counts) == 1 else _GatherRows.apply(rows, counts, group)

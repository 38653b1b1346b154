"""Taking a vocabulary-sharded DTensor apart into its local slice and a `VocabShard`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._head import Head
from ._shard import VocabShard


def is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            f"a DTensor has placements {tensor.placements}; redistribute the partial one"
        )
    return tensor.to_local()


def _shard_of(tensor: Any, dim: int, name: str) -> VocabShard | None:
    mesh, size = tensor.device_mesh, tensor.shape[dim]
    split = {
        axis: placement.dim % tensor.dim()
        for axis, placement in enumerate(tensor.placements)
        if placement.is_shard()
    }
    axes = [axis for axis, split_dim in split.items() if split_dim == dim]
    if len(axes) > 1 or (name == "weight" and len(split) > len(axes)):
        raise ValueError(
            f"{name} must be sharded over the vocabulary alone, on one mesh axis; "
            f"got placements {tensor.placements}"
        )
    if not axes:
        return None
    step, rank = -(-size // mesh.size(axes[0])), mesh.get_local_rank(axes[0])
    start, stop = min(size, rank * step), min(size, (rank + 1) * step)
    return VocabShard(start, stop, size, mesh.get_group(axes[0]))


def localise(head: Head, shard: VocabShard | None) -> tuple[Head, VocabShard | None]:
    first = head.views[0]
    tensor, dim, name = (
        (first, first.dim() - 1, "logits") if head.weight is None else (head.weight, 0, "weight")
    )
    if is_dtensor(tensor):
        if shard is not None:
            raise ValueError(f"{name} is a DTensor, which knows its own shard; leave out shard=")
        shard = _shard_of(tensor, dim, name)
    return Head.from_tensors([local(part) for part in head.tensors]), shard

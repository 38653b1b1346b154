"""Taking a vocabulary-sharded DTensor apart into its local slice and a `VocabShard`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .shards import VocabShard


def _is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    if not _is_dtensor(tensor):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            f"a DTensor has placements {tensor.placements}; redistribute the partial one"
        )
    return tensor.to_local()


def shard_of(tensor: Any, name: str, given: VocabShard | None) -> VocabShard | None:
    """The shard of a DTensor `"weight"` or `"logits"`; for a plain tensor, the `given` one."""
    if not _is_dtensor(tensor):
        return given
    if given is not None:
        raise ValueError(f"{name} is a DTensor, which knows its own shard; leave out shard=")
    dim = 0 if name == "weight" else tensor.dim() - 1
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

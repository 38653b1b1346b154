"""Vocabulary shards, DTensors, and the collectives that join ranks."""

from .collectives import (
    ALONE,
    Group,
    all_gather,
    all_reduce,
    gather_rows,
    integers,
    raise_if_any_failed,
    rank_in,
    replicated,
    with_value,
    world_size,
)
from .dtensor import local, shard_of
from .shards import VocabShard, check_shards, gather_statistics

__all__ = [
    "ALONE",
    "Group",
    "VocabShard",
    "all_gather",
    "all_reduce",
    "check_shards",
    "gather_rows",
    "gather_statistics",
    "integers",
    "local",
    "raise_if_any_failed",
    "rank_in",
    "replicated",
    "shard_of",
    "with_value",
    "world_size",
]

"""What the training loop knows about waiting, remaining work and memory."""

from __future__ import annotations

import math
import sys
import time
from functools import cache
from typing import Any

from fairseq.data.iterators import GroupedIterator


class _Loader:
    """The latest fetch of an update's batches. Validation does not go through this iterator."""

    waited = 0.0
    done_in_epoch = 0
    updates_per_epoch = 0


@cache
def watch_loader() -> _Loader:
    loader, fetch = _Loader(), GroupedIterator.__next__

    def timed_fetch(iterator: Any) -> Any:
        started = time.perf_counter()
        batches = fetch(iterator)
        loader.waited = time.perf_counter() - started
        loader.done_in_epoch, loader.updates_per_epoch = iterator.n, len(iterator)
        return batches

    GroupedIterator.__next__ = timed_fetch
    return loader


def seconds_left(trainer: Any, epoch: int, seconds_per_update: float) -> float:
    """Until the first of the run's limits; infinite if it has none."""
    limits, loader, left = trainer.cfg.optimization, watch_loader(), [math.inf]
    if limits.max_update:
        left.append((limits.max_update - trainer.get_num_updates()) * seconds_per_update)
    if limits.max_epoch and loader.updates_per_epoch:
        updates = (limits.max_epoch - epoch + 1) * loader.updates_per_epoch - loader.done_in_epoch
        left.append(updates * seconds_per_update)
    if limits.stop_time_hours:
        left.append(limits.stop_time_hours * 3600 - trainer.cumulative_training_time())
    return max(0, min(left))


def peak_gigabytes(trainer: Any, meters: Any) -> float:
    """Of this rank's GPU in this update, or on the CPU, of this process so far."""
    if "gb_free" in meters:
        # The trainer has read CUDA's peak already, and reset it.
        return trainer.cuda_env.total_memory_in_GB - meters["gb_free"].val
    if sys.platform == "win32":
        return 0.0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30

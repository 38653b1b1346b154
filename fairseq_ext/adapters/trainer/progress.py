"""What the training loop knows about waiting, remaining work and memory."""

from __future__ import annotations

import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Progress:
    epoch: int = 1
    done_in_epoch: int = 0
    updates_per_epoch: int = 0
    data_wait: float = 0.0
    """Seconds that the latest update's batches took to come."""

    def seconds_left(self, trainer: Any, seconds_per_update: float) -> float:
        """Until the first of the run's limits; infinite if it has none."""
        limits, left = trainer.cfg.optimization, [math.inf]
        if limits.max_update:
            left.append((limits.max_update - trainer.get_num_updates()) * seconds_per_update)
        if limits.max_epoch and self.updates_per_epoch:
            epochs = limits.max_epoch - self.epoch + 1
            left.append((epochs * self.updates_per_epoch - self.done_in_epoch) * seconds_per_update)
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
    # Where Linux gives this figure, it beats getrusage's, which begins at the launcher's peak.
    with suppress(OSError, IndexError):
        status = Path("/proc/self/status").read_bytes()
        return int(re.findall(rb"VmHWM:\s+(\d+)", status)[0]) / 2**20
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30

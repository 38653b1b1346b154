"""--running-statistics: watches each update and logs through fairseq's meters."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from fairseq.logging import metrics

from ..adapters.trainer import TrainerHooks, data_parallel_group, peak_gigabytes
from ..metrics import RunningValues
from ._flags import read_names

logger = logging.getLogger(__name__)

_TIMES = ("update_time", "data_wait")


def _slowest_rank(values: list[float], device: torch.device) -> list[float]:
    group = data_parallel_group()
    if group is None:
        return values
    worst = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX, group)
    return worst.tolist()


class Monitor:
    def __init__(self, keys: str, window: int, hooks: TrainerHooks) -> None:
        self._keys = read_names(keys)
        self._window = window
        self._progress, self._stored = hooks.progress, hooks.stored
        self._reports = 0

    def run(self, trainer: Any, update: Callable[[], Any]) -> Any:
        # These meters see this update alone, after the ranks' values have been reduced.
        reports = self._reports
        with metrics.aggregate() as meters:
            result = update()
        # After an overflow the update is skipped, or under AMP retried from inside and reported.
        if result is None or self._reports != reports:
            return result
        self._reports += 1
        state = self._stored.data.setdefault("running_statistics", {})
        running = RunningValues(state.setdefault("values", {}), self._window)
        report = self._values(meters, running)

        own = [
            meters["train_wall"].sum,
            self._progress.data_wait,
            peak_gigabytes(trainer, meters),
        ]
        *times, memory = _slowest_rank(own, trainer.device)
        for name, seconds in zip(_TIMES, times, strict=True):
            running.add(name, seconds)
            report[name] = running.summary(name)["mean"]
        left = self._progress.seconds_left(trainer, sum(report[name] for name in _TIMES))
        if math.isfinite(left):
            report["eta"] = round(left)
        report["peak_mem_gb"] = state["peak_mem_gb"] = max(memory, state.get("peak_mem_gb", 0))
        for name, value in report.items():
            # With weight 0, a meter shows its latest value.
            metrics.log_scalar(
                name, value, weight=0, priority=900, round=6 if name in _TIMES else 4
            )
        return result

    def _values(self, meters: Any, running: RunningValues) -> dict[str, float]:
        report = {}
        for key in self._keys:
            if key in meters:
                meter = meters[key]
                value = meter.avg if hasattr(meter, "avg") else meters.get_smoothed_value(key)
                running.add(key, math.nan if value is None else float(value))
            elif self._reports == 1:
                logged = ", ".join(name for name in meters if not name.startswith("_"))
                logger.warning(f"--running-keys names {key!r}, but this update logged: {logged}")
            report.update({f"{key}_{kind}": x for kind, x in running.summary(key).items()})
        return report

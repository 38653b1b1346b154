"""Which way --best-checkpoint-metric improves."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)

_FLAG = "maximize_best_checkpoint_metric"


def maximize_if_due(cfg: Any, maximizes: Callable[[str], bool]) -> None:
    """Or fairseq would keep the worst checkpoint, and take every gain for a plateau."""
    metric = cfg.checkpoint.best_checkpoint_metric
    if getattr(cfg.checkpoint, _FLAG) or not maximizes(metric):
        return
    # The schedule has a copy of the flag, as has every part that is configured by a namespace.
    for name in cfg:
        part = cfg[name]
        if _FLAG in (part.keys() if hasattr(part, "keys") else getattr(part, "__dict__", ())):
            setattr(part, _FLAG, True)
    logger.info(f"higher is better for {metric}, as with --maximize-best-checkpoint-metric")

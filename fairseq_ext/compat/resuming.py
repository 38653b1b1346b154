"""A resumed run keeps the repairs that it began with, which its checkpoints list."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import wraps
from types import ModuleType
from typing import Any

from . import changes
from .checkpoints import editing_loaded
from .faults import LASTING

KEY = "fairseq_ext_repairs"


def _was_unscaled_once(state: Mapping[str, Any]) -> bool | None:
    """Adam's second moments have the size of the logged `gnorm`, or that over the loss scale.

    None if the checkpoint does not show which.
    """
    try:
        optimizer, cfg = state["last_optimizer_state"], state["cfg"]
        logged = {key: x for _, key, _, x in state["extra_state"]["metrics"]["default"]}
        norm, scale = (float(logged[key]["val"]) for key in ("gnorm", "loss_scale"))
        norm = min(norm, cfg["optimization"]["clip_norm"] or math.inf)
        group = optimizer["param_groups"][0]  # apex counts its steps there
        squares = sum(
            float(x["exp_avg_sq"].sum()) / (1 - group["betas"][1] ** float({**group, **x}["step"]))
            for x in optimizer["state"].values()
        )
        gap = math.log(math.sqrt(squares) / norm)
        return abs(gap) < abs(gap + math.log(scale))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _infer_repairs(state: Mapping[str, Any], cfg: Any) -> list[str]:
    """For a checkpoint that lists none: fairseq's own, or one of our releases up to 07922ee."""
    ours = state["extra_state"].get("fairseq_ext")
    had = set() if ours is None else {"last-batch"}
    if "progress" in (ours or ()):  # only 07922ee wrote that
        had |= {"amp-unscaling", "stale-loader", "long-lines"}
    # With a file for each rank, the ranks could read their moments differently.
    sharded = getattr(cfg.distributed_training, "use_sharded_state", False)
    once = _was_unscaled_once(state) if getattr(cfg.common, "amp", False) and not sharded else None
    if once is not None:
        had = had | {"amp-unscaling"} if once else had - {"amp-unscaling"}
    return sorted(had)


def keep_repairs_of_run(module: ModuleType) -> bool:
    load, save = module.Trainer.load_checkpoint, module.Trainer.save_checkpoint

    @wraps(load)
    def load_checkpoint(self: Any, *args: Any, **options: Any) -> Any:
        def fill_in(state: dict[str, Any]) -> None:
            if KEY not in state["extra_state"]:
                state["extra_state"][KEY] = _infer_repairs(state, self.cfg)

        # One rank may read the file for all, and only that one is sure to see the whole of it.
        with editing_loaded(fill_in):
            extra_state = load(self, *args, **options)
        # Fine-tuning, or a reset optimiser, counts its updates from 0 and is a new run.
        resumed = extra_state and self.get_num_updates()
        changes.start_run(set(extra_state.get(KEY, ()) if resumed else LASTING))
        return extra_state

    @wraps(save)
    def save_checkpoint(self: Any, filename: str, extra_state: Any, *args: Any, **more: Any) -> Any:
        return save(self, filename, {**extra_state, KEY: changes.in_force()}, *args, **more)

    module.Trainer.load_checkpoint = load_checkpoint
    module.Trainer.save_checkpoint = save_checkpoint
    return True

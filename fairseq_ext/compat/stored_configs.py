"""Opening a checkpoint whose task or criterion had other settings in the code that wrote it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from .older import ctc_task

logger = logging.getLogger(__name__)

_RECOGNISERS = ("wav2vec_ctc", "wav2vec_seq2seq")
# Those of the checkpoints that were read. Any other unknown key is a typo, and stays one.
_lost: set[str] = set()
_warned: set[str] = set()


def _note_keys(cfg: Any, known: Mapping[str, Any]) -> None:
    task, model = cfg.get("task"), cfg.get("model")
    if not (isinstance(task, MutableMapping) and isinstance(model, Mapping)):
        return
    # Fine-tuning has since become a task of its own.
    if task.get("_name") == "audio_pretraining" and model.get("_name") in _RECOGNISERS:
        task["_name"] = ctc_task()
    if config := known.get(task.get("_name", "")):
        _lost.update(set(task).difference(config.__dataclass_fields__))
    if "w2v_args" in model and isinstance(model["w2v_args"], Mapping):
        _note_keys(model["w2v_args"], known)


def _drop_lost_keys(tasks: Any) -> None:
    from omegaconf import open_dict

    merge = tasks.merge_with_parent

    @wraps(merge)
    def merge_known_keys(known: Any, cfg: Any, *args: Any, **options: Any) -> Any:
        lost = _lost.intersection(cfg).difference(known.__dataclass_fields__)
        if lost - _warned:
            logger.warning(
                "the checkpoint's task has settings that this fairseq lacks, which are left out: "
                + ", ".join(sorted(_lost - _warned))
            )
            _warned.update(_lost)
        for key in lost:
            with open_dict(cfg):
                del cfg[key]
        return merge(known, cfg, *args, **options)

    tasks.merge_with_parent = merge_known_keys


def tolerate_lost_keys(module: ModuleType) -> bool:
    upgrade = module._upgrade_state_dict

    @wraps(upgrade)
    def upgrade_and_note(state: Any) -> Any:
        args = state.get("args")
        if getattr(args, "arch", None) in _RECOGNISERS and args.task == "audio_pretraining":
            args.task = ctc_task()
        state, first, tasks = upgrade(state), not _lost, sys.modules["fairseq.tasks"]
        # A config that cannot be read is for fairseq to report, if it ever reads it.
        with suppress(Exception):
            _note_keys(state["cfg"], tasks.TASK_DATACLASS_REGISTRY)
        if first and _lost:
            _drop_lost_keys(tasks)
        return state

    vars(module)["_upgrade_state_dict"] = upgrade_and_note
    return True


def tolerate_lost_flags(module: ModuleType) -> bool:
    """Our criterions store the flags of every registered term, of those that were not used too."""
    from fairseq import registry

    upgrade, merge = module._upgrade_state_dict, registry.merge_with_parent
    stored: set[str] = set()

    @wraps(upgrade)
    def upgrade_and_note(state: Any) -> Any:
        state = upgrade(state)
        with suppress(Exception):  # as above
            criterion = state["cfg"]["criterion"]
            if "loss_terms" in criterion or criterion["_name"].startswith("fused_"):
                stored.update(criterion)
        return state

    @wraps(merge)
    def merge_known_flags(known: Any, cfg: Any, *args: Any, **options: Any) -> Any:
        from omegaconf import open_dict

        fields = getattr(known, "__dataclass_fields__", ())
        is_criterion = cfg.get("_name") in registry.REGISTRIES["criterion"]["registry"]
        if is_criterion and (lost := sorted(stored.intersection(cfg).difference(fields))):
            logger.warning(
                f"the checkpoint's criterion has flags that {cfg['_name']} and its terms lack, "
                "which are left out: " + ", ".join(f"{key}={cfg[key]!r}" for key in lost)
            )
            with open_dict(cfg):
                for key in lost:
                    del cfg[key]
        return merge(known, cfg, *args, **options)

    vars(module)["_upgrade_state_dict"] = upgrade_and_note
    registry.merge_with_parent = merge_known_flags
    return True

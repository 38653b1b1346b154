"""Our flags under the commands that do not train, where fairseq parses them and then drops them."""

from __future__ import annotations

import dataclasses
import logging
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.tasks import TASK_REGISTRY
from omegaconf import OmegaConf, open_dict

logger = logging.getLogger(__name__)


def _has_our_flags(name: Any) -> bool:
    return hasattr(CRITERION_REGISTRY.get(name), "_own_flags")


def refuse_flags_in_inference(
    original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuses our flags under a command that builds no criterion, such as fairseq-generate."""
    result = original(parser, *args, **kwargs)
    flags = vars(result[0] if isinstance(result, tuple) else result)
    infers = flags.keys() & {"beam", "context_window"} and "max_update" not in flags
    if infers and _has_our_flags(name := flags.get("criterion")):
        for flag in CRITERION_REGISTRY[name]._own_flags(TASK_REGISTRY.get(flags.get("task"))):
            if flag in flags and flags[flag] != parser.get_default(flag):
                raise ValueError(
                    f"--{flag.replace('_', '-')} would do nothing, since this command builds no "
                    "criterion; leave it out, or use fairseq-train or fairseq-validate"
                )
    return result


def _as_dict(part: Any) -> dict[str, Any]:
    if part is None or isinstance(part, Namespace):
        return dict(getattr(part, "__dict__", {}))
    return dict(OmegaConf.to_container(part))


def take_named_criterion(
    original: Callable[..., Any], cfg: Any, overrides: Mapping[str, Any]
) -> None:
    """Lets fairseq-validate take a criterion of ours in place of the checkpoint's."""
    name = overrides.get("criterion")
    if isinstance(name, str) and (name.startswith("fused_") or _has_our_flags(name)):
        _replace_criterion(cfg, name, overrides)
    original(cfg, overrides)
    if overrides.get("report_generation") and "report_generation" not in _as_dict(cfg.criterion):
        raise ValueError(
            "report_generation would do nothing, since the checkpoint's criterion has no such "
            "flag; give --criterion fused_label_smoothed_cross_entropy too"
        )


def _replace_criterion(cfg: Any, name: str, overrides: Mapping[str, Any]) -> None:
    stored, config = _as_dict(cfg.criterion), CRITERION_DATACLASS_REGISTRY.get(name)
    if config is None:
        # One with no dataclass reads a namespace, in which fairseq replaces every flag itself.
        if not isinstance(cfg.criterion, Namespace) and stored.get("_name") != name:
            raise ValueError(
                f"--criterion {name} cannot take the place of the checkpoint's "
                f"{stored.get('_name')}; leave it out"
            )
        return
    names = [field.name for field in dataclasses.fields(config)]
    kept = {key: stored[key] for key in names if key in stored}
    given = {key: overrides[key] for key in names if key in overrides}
    if _has_our_flags(name):
        task = overrides.get("task") or _as_dict(cfg.task).get("_name")
        CRITERION_REGISTRY[name]._check_validation(kept, given, TASK_REGISTRY.get(task))
    if stored.get("_name") != name:
        logger.info(f"{name} takes the place of the checkpoint's criterion, {stored.get('_name')}")
    with open_dict(cfg):
        cfg.criterion = {**kept, **given, "_name": name}

"""Declaring a config field together with the values that it may take."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..functional._checks import check_choice, check_range


def flag(default: Any, help: str, check: Callable[[str, Any], None] | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "check": check})


def within(*bounds: float, **openness: bool) -> Callable[[str, Any], None]:
    """A check that takes the arguments of `check_range`; with none, finite and at least 0."""
    return lambda name, value: check_range(name, value, *bounds, **openness)


def choice(choices: Sequence[str], help: str) -> Any:
    """A flag that takes one of `choices`, the first by default."""
    return flag(choices[0], f"{help}: {', '.join(choices)}", partial(check_choice, choices=choices))


def check_flags(config_class: type, cfg: Any) -> None:
    for field in dataclasses.fields(config_class):
        if check := field.metadata.get("check"):
            check("--" + field.name.replace("_", "-"), getattr(cfg, field.name))

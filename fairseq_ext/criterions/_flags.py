"""Declaring config fields with the values that they may take, and reading compound ones."""

import argparse
import ast
import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import UnionType
from typing import Any, Union, get_type_hints

import torch
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.dataclass import FairseqDataclass
from fairseq.registry import REGISTRIES

from ..adapters.model import uncompiled, unwrap
from ..compat.older import smooths_over_all
from ..functional import BACKENDS, check_choice, check_range, triton_obstacle


def flag(
    default: Any,
    help: str,
    check: Callable[[str, Any], None] | None = None,
    *,
    needs: str | None = None,
) -> Any:
    """A config's field, which `check(name, value)` is given at the start.

    `needs` names the field without which this one does nothing, and is refused.
    """
    metadata = {"help": help, "check": check, "needs": needs}
    return dataclasses.field(default=default, metadata=metadata)


def number(
    default: float | None, help: str, check: Callable[[str, Any], None] | None = None
) -> Any:
    """A term's number, declared as `Any`.

    If the task or the model has a flag of the same name, fairseq gives us its value too, and that
    may be of any type. So it is converted and checked only if the term is on.
    """
    metadata = {"help": help, "check": check, "number": True}
    return dataclasses.field(default=default, metadata=metadata)


def within(*bounds: float, **openness: bool) -> Callable[[str, Any], None]:
    """A check that takes the arguments of `check_range`; with none, finite and at least 0."""
    return lambda name, value: check_range(name, value, *bounds, **openness)


def choice(choices: Sequence[str], help: str, *, needs: str | None = None) -> Any:
    """A flag that takes one of `choices`, the first by default."""
    check = partial(check_choice, choices=choices)
    return flag(choices[0], f"{help}: {', '.join(choices)}", check, needs=needs)


@dataclasses.dataclass
class SmoothingConfig(FairseqDataclass):
    label_smoothing: float = flag(0.0, "probability mass taken from the target", within(0, 1))
    # The default is what this copy of fairseq does.
    smooth_over: str = choice(
        ("all", "others") if smooths_over_all() else ("others", "all"),
        "the classes that get the smoothing mass",
        needs="label_smoothing",
    )


def _check_backend(name: str, backend: str) -> None:
    check_choice(name, backend, BACKENDS)
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if backend == "triton" and (obstacle := triton_obstacle(device_type)):
        raise ValueError(f"{name} triton cannot run: {obstacle}; use {name} auto")


@dataclasses.dataclass
class BackendConfig(FairseqDataclass):
    loss_backend: str = flag(
        "auto", f"what does the arithmetic on a tile: {', '.join(BACKENDS)}", _check_backend
    )


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def own_fields(config: type) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(config) if field.name != "_name"]


def add_flags(config: Any, more: Any, *, checked: bool, without: Collection[str] = ()) -> None:
    """In place, so that the class is still pickled by its name for a spawned rank."""
    for field in own_fields(more):
        if field.name not in config.__dataclass_fields__ and field.name not in without:
            added: Any = copy.copy(field)
            added.type = _as_fairseq_parses(
                _hints(more, len(more.__dataclass_fields__))[field.name]
            )
            added.metadata = field.metadata if checked else {**field.metadata, "check": None}
            config.__dataclass_fields__ = {**config.__dataclass_fields__, field.name: added}
            config.__annotations__[field.name] = added.type
            setattr(config, field.name, _default(field))


@cache
def _hints(config: type, _fields: int) -> dict[str, Any]:
    """A config gains fields, so their number is part of the key."""
    return get_type_hints(config)


def _as_fairseq_parses(hint: Any) -> Any:
    return Union[hint.__args__] if isinstance(hint, UnionType) else hint  # noqa: UP007


def _default(field: dataclasses.Field) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def check_flags(config: type, cfg: Any) -> None:
    for field in own_fields(config):
        if check := field.metadata.get("check"):
            check(spelled(field.name), getattr(cfg, field.name))


def read_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number, got {value!r}") from None


def read_flags(term_config: type, cfg: Any) -> Any:
    """A term's own config, checked."""
    values = {}
    for field in own_fields(term_config):
        if (value := getattr(cfg, field.name)) is None:
            continue
        name = spelled(field.name)
        values[field.name] = read_number(name, value) if "number" in field.metadata else value
        if check := field.metadata.get("check"):
            check(name, values[field.name])
    return term_config(**values)


def given_flags(term_config: type, criterion_config: type, cfg: Any) -> list[str]:
    """The names of a term's flags that ask for something other than the criterion's default."""
    defaults = defaults_of(criterion_config)
    names = (x.name for x in own_fields(term_config) if not str(x.default).startswith("${"))
    return [name for name in names if getattr(cfg, name) and getattr(cfg, name) != defaults[name]]


def defaults_of(config: type) -> dict[str, Any]:
    return {field.name: _default(field) for field in own_fields(config)}


def lone_flags(config: type, cfg: Any) -> Iterator[tuple[str, str]]:
    """Those that lack the flag which they need, each with the reason."""
    for field in own_fields(config):
        if (needed := field.metadata.get("needs")) and not getattr(cfg, needed):
            yield field.name, f"without {spelled(needed)}; give that too, or leave it out"


def refuse_idle(idle: Iterable[tuple[str, str]], given: Collection[str]) -> None:
    for name, reason in idle:
        if name in given:
            raise ValueError(f"{spelled(name)} would do nothing {reason}")


def own_flags(config: type, class_name: str, task_class: type | None) -> list[str]:
    """Those that neither the task has too, nor the criterion of fairseq's that this one follows."""
    theirs = flags_of(task_class)
    for stock in CRITERION_REGISTRY.values():
        is_followed = stock.__name__ in (class_name, "LabelSmoothedCrossEntropyCriterion")
        if is_followed and stock.__module__.startswith("fairseq."):
            theirs |= flags_of(stock)
    fields = (field for field in own_fields(config) if "check" in field.metadata)
    return [field.name for field in fields if field.name not in theirs]


def flags_of(owner: Any) -> set[str]:
    """Of a class with fairseq's `add_args`, by their names in a config."""
    parser = argparse.ArgumentParser()
    with suppress(Exception):  # it may count on flags that only the real parser has
        owner.add_args(parser)
    return {action.dest for action in parser._actions}


def flags_of_others(trainer: Any) -> set[str]:
    """The task's, the model's, the optimiser's and so on. Ours of that name get their values."""
    owners = [type(trainer.task), type(uncompiled(unwrap(trainer.get_model())))]
    names: set[str] = set()
    for part in trainer.cfg.keys() - {"criterion"}:
        settings = trainer.cfg[part]
        # A part that has no dataclass gets every flag of the job, so its class must be asked.
        if isinstance(settings, argparse.Namespace):
            chosen = getattr(settings, part, None)
            owners.append(REGISTRIES.get(part, {}).get("registry", {}).get(chosen))
        elif hasattr(settings, "keys"):
            names.update(settings.keys())
    return names.union(*map(flags_of, owners))


def _literal(setting: Any) -> Any:
    """Accept Python's spelling of a list or dict too, which fairseq's own flags use."""
    if isinstance(setting, str) and setting.lstrip().startswith(("[", "{")):
        try:
            return ast.literal_eval(setting.strip())
        except (SyntaxError, ValueError):
            return setting.strip("[]{} ")
    return setting


def read_names(setting: Any) -> list[str]:
    """From `a,b` on the command line, or a list in Hydra."""
    setting = _literal(setting) or ()
    items = setting.split(",") if isinstance(setting, str) else map(str, setting)
    return [item.strip() for item in items if item.strip()]


def read_pairs(flag: str, setting: Any, example: str) -> dict[str, str]:
    setting = _literal(setting)
    if isinstance(setting, Mapping):
        return {str(name): str(value) for name, value in setting.items()}
    pairs: dict[str, str] = {}
    for item in read_names(setting):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise ValueError(f"{flag} takes name=value pairs such as {example}, got {item!r}")
        if name in pairs:
            raise ValueError(f"{flag} gives {name!r} twice")
        pairs[name] = value
    return pairs


def read_numbers(flag: str, setting: Any, example: str) -> dict[str, float]:
    numbers = {}
    for name, text in read_pairs(flag, setting, example).items():
        try:
            numbers[name] = float(text)
        except ValueError:
            numbers[name] = math.nan
        if not math.isfinite(numbers[name]):
            raise ValueError(
                f"{flag}: the weight of {name!r} must be a finite number, got {text!r}"
            )
    return numbers

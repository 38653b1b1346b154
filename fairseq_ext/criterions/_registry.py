"""Registering a term, and keeping fairseq's registry of criterions in step with every addition."""

import re
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import wraps
from typing import Any, TypeVar

import fairseq.criterions
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from hydra.core.config_store import ConfigStore

from ..functional import check_choice
from ._chosen_terms import configs_of
from ._flags import add_flags, own_fields
from ._foreign_flags import ForeignConfig
from ._fused_names import add_fused_names, is_generated
from ._likelihood import Likelihood
from ._term import TERMS, BatchTerm, RowsTerm, Term

T = TypeVar("T", bound=Callable[..., Any])

_stored: dict[str, tuple[type, int]] = {}
"""Each criterion's config as Hydra has it, with the number of its fields."""


def register_term(
    name: str,
    *,
    on: str = "rows",
    views: int = 1,
    teacher: bool = False,
    inputs: Callable[..., Any] | None = None,
    dataclass: type | None = None,
) -> Callable[[T], T]:
    """Make a function, or a subclass of `Term`, a name of `--loss-terms`.

    Args:
        on: what the function takes. For "rows", `Rows`, and it returns a loss for each. For
            "batch", a `Batch`, and it returns a loss for each sentence, or their sum.
        views: with 2, the model runs on a second view too.
        teacher: whether it needs the teacher of `--teacher-path`.
        inputs: takes the `Batch`, and returns what `rows.inputs` gives the rows of.
        dataclass: the term's flags. The function then takes them as a second argument.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise ValueError(f'register_term takes a name such as "my_term", got {name!r}')
    if name in (*TERMS, "none", "likelihood"):
        raise ValueError(f"the name {name!r} is taken; give the term another")
    check_choice("on", on, ("rows", "batch"))
    check_choice("views", str(views), ("1", "2"))
    if dataclass is not None and not is_dataclass(dataclass):
        raise TypeError(f"the flags of the term {name} must be a dataclass, got {dataclass!r}")

    for field in own_fields(dataclass) if dataclass else ():
        if field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"the flag {field.name} of the term {name} needs a default")

    def add(given: T) -> T:
        term: Any = given
        is_class = isinstance(given, type) and issubclass(given, Term)
        if inputs and (is_class or on != "rows"):
            raise ValueError(f"only a function of rows takes inputs, and the term {name} is none")
        if not is_class:
            own = {"function": given, "inputs": inputs, "__module__": given.__module__}
            term = type(name, (RowsTerm if on == "rows" else BatchTerm,), own)
        term.config, term.views = dataclass or term.config, max(views, term.views)
        term.teacher = teacher or term.teacher
        _refuse_flags_of_others(name, term)
        TERMS[name] = term
        if _stored:  # or else the built-in criterions are still to come
            update_registry()
        return given

    return add


def _refuse_flags_of_others(name: str, term: type[Term]) -> None:
    ours = {field.name: field for config in configs_of(term) for field in own_fields(config)}
    for other, kind in TERMS.items():
        for field in (field for config in configs_of(kind) for field in own_fields(config)):
            if ours.get(field.name, field) is not field:
                raise ValueError(
                    f"--{field.name.replace('_', '-')} is a flag of the term {other}; give that of "
                    f"{name} another name"
                )


def update_registry() -> None:
    """Give every criterion its `fused_` name, and every likelihood the flags of every term."""
    _share_flags(ForeignConfig)
    add_fused_names()
    for name, criterion in CRITERION_REGISTRY.items():
        config = CRITERION_DATACLASS_REGISTRY.get(name)
        if issubclass(criterion, Likelihood):
            if config is None or issubclass(criterion.config, config):
                config = CRITERION_DATACLASS_REGISTRY[name] = criterion.config
                setattr(criterion, "__dataclass", config)
            add_flags(config, criterion.config, checked=True)
            _share_flags(config)
        elif config is None or not is_generated(name):
            continue
        if _stored.get(name) != (now := (config, len(fields(config)))):
            _stored[name], node = now, config()
            node._name = name
            ConfigStore.instance().store(name, node, group="criterion", provider="fairseq")


def _share_flags(config: type) -> None:
    for own in (own for term in TERMS.values() for own in configs_of(term)):
        add_flags(config, own, checked=False)


def follow_registrations() -> None:
    register = fairseq.criterions.register_criterion

    @wraps(register)
    def register_criterion(name: str, *args: Any, **kwargs: Any) -> Callable[[type], type]:
        def add(cls: type) -> type:
            if is_generated(name):  # the user's own comes first
                del CRITERION_REGISTRY[name]
                CRITERION_DATACLASS_REGISTRY.pop(name, None)
            register(name, *args, **kwargs)(cls)
            update_registry()
            return cls

        return add

    fairseq.criterions.register_criterion = register_criterion
    update_registry()

"""From the flags of one criterion to its terms, and the refusal of flags that would do nothing."""

import re
from collections.abc import Iterator
from typing import Any

from ..adapters.protocols import Task
from ._flags import flags_of_others, given_flags, read_flags, read_names, within
from ._term import TERMS, TeacherConfig, Term
from ._term_weights import TermWeights


def _names(cfg: Any) -> list[str]:
    names = [name for name in read_names(cfg.loss_terms) if name != "none"]
    for name in names:
        if name not in TERMS:
            raise ValueError(
                f"--loss-terms names {name!r}, which is not a term; choose from "
                f"{', '.join(TERMS)}, or give the --user-dir that registers it"
            )
    return [name for name in TERMS if name in names]


def configs_of(term: type[Term]) -> list[type]:
    return [config for config in (term.config, term.teacher and TeacherConfig) if config]


def _weight_flags(cfg: Any) -> tuple[Any, Any] | None:
    """None unless they are meant for the terms: a task or a model may have such flags too."""
    names, settings = _names(cfg), (cfg.loss_weights, cfg.loss_ramps)
    takes_any = any(TERMS[name].names_its_losses for name in names)
    return settings if takes_any or set(names) & set(re.findall(r"[\w-]+", str(settings))) else None


def choose_terms(cfg: Any, task: Task) -> tuple[dict[str, Term], TermWeights]:
    """Those that are named and have a weight, in the order of their registration."""
    names, terms = _names(cfg), {}
    given, ramps = _weight_flags(cfg) or (None, None)
    weights = TermWeights(given, ramps, names)
    if weights.others and not any(TERMS[name].names_its_losses for name in names):
        raise ValueError(
            f"--loss-weights or --loss-ramps names {weights.others[0]!r}, which is not in "
            f"--loss-terms {','.join(names)}; add it, or for a loss of the model's add model"
        )
    weights.check_others()
    for name in names:
        kind = TERMS[name]
        flags = kind.config and read_flags(kind.config, cfg)
        if weights.at(name) and kind.is_on(flags):
            term = terms[name] = kind(flags, task)
            within(*term.weight_range)(f"--loss-weights: the weight of {name!r}", weights.at(name))
    return terms, weights


def _idle_flags(config: type, cfg: Any) -> Iterator[tuple[str, str]]:
    """Each, with a term that would read it."""
    used = [x for name in _names(cfg) for x in configs_of(TERMS[name])]
    for name, term in TERMS.items():
        for own in configs_of(term):
            yield from ((x, name) for x in given_flags(own, config, cfg) if own not in used)
    for given in ("loss_weights", "loss_ramps") if _weight_flags(cfg) is None else ():
        if getattr(cfg, given):
            words = re.findall(r"[\w-]+", str(getattr(cfg, given)))
            yield given, next((word for word in words if word in TERMS), "model")


def refuse_idle_flags(config: type, cfg: Any, trainer: Any) -> None:
    """Unless one is another's flag of the same name, or `none` asks for a baseline."""
    for idle, term in () if read_names(cfg.loss_terms) == ["none"] else _idle_flags(config, cfg):
        if idle not in flags_of_others(trainer):
            raise ValueError(
                f"--{idle.replace('_', '-')} would do nothing, since {term} is not in "
                f"--loss-terms; give --loss-terms {','.join([*_names(cfg), term])}, or leave it out"
            )

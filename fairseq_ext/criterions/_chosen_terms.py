"""From the flags of one criterion to its terms, and the refusal of flags that would do nothing."""

import re
from collections.abc import Iterator
from typing import Any

from ..adapters.protocols import Task
from ._base import IN_TRAINING_ONLY
from ._flags import flags_of_others, given_flags, own_fields, read_flags, read_names, within
from ._sentences import text_flags_in_use
from ._term import TERMS, FunctionTerm, TeacherConfig, Term
from ._term_weights import TermWeights


def _known(flag: str, names: list[str]) -> list[str]:
    for name in names:
        if name not in TERMS:
            raise ValueError(
                f"{flag} names {name!r}, which is not a term; choose from "
                f"{', '.join(TERMS)}, or give the --user-dir that registers it"
            )
    return [name for name in TERMS if name in names]


def _names(cfg: Any) -> list[str]:
    return _known("--loss-terms", [name for name in read_names(cfg.loss_terms) if name != "none"])


def _logged_names(cfg: Any) -> list[str]:
    names = _known("--log-terms", read_names(cfg.log_terms))
    for name in names:
        if name in _names(cfg):
            raise ValueError(f"{name} is in --loss-terms and in --log-terms; leave one out")
        if not issubclass(TERMS[name], FunctionTerm):
            raise ValueError(
                f"--log-terms takes terms that are one function, and {name} is a class, which may "
                "change the likelihood; leave it out"
            )
    return names


def logged_terms(cfg: Any, task: Task) -> dict[str, Term]:
    kinds = {name: TERMS[name] for name in _logged_names(cfg)}
    return {name: x(x.config and read_flags(x.config, cfg), task) for name, x in kinds.items()}


def needs_one_pass(term: Term | type[Term]) -> bool:
    """Validation makes no second view, and asks no teacher."""
    return term.views == 1 and not term.teacher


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
    used = [x for name in [*_names(cfg), *_logged_names(cfg)] for x in configs_of(TERMS[name])]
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


def flags_of_training_terms(cfg: Any) -> Iterator[tuple[str, str]]:
    """Those that validation does not read, each with the reason."""
    named = {name: TERMS[name] for name in _names(cfg)}
    logged = {name: TERMS[name] for name in _logged_names(cfg)}
    validated = {name for name, term in named.items() if term.in_validation}
    if named and not validated:
        yield "loss_terms", IN_TRAINING_ONLY
    if not validated:
        yield "loss_weights", IN_TRAINING_ONLY
    if not all(map(needs_one_pass, logged.values())):
        yield "log_terms", "in validation, which has no second view and no teacher; leave it out"
    validated |= logged.keys()
    for name, term in TERMS.items():
        absent = f"without {name} in --loss-terms; add it, or leave the flag out"
        for field in own_fields(term.config) if term.config and name not in validated else ():
            yield field.name, absent if term.in_validation else IN_TRAINING_ONLY
    # A teacher is loaded though it is not asked, so its files must be found.
    for field in (
        () if any(x.teacher for x in (named | logged).values()) else own_fields(TeacherConfig)
    ):
        yield field.name, IN_TRAINING_ONLY


def idle_text_flags(cfg: Any, training: bool) -> Iterator[tuple[str, str]]:
    """Those that neither --report-generation nor a term reads, each with the reason."""
    if not hasattr(cfg, "bleu_tokenize") or read_names(cfg.loss_terms) == ["none"]:
        return
    used = text_flags_in_use(cfg)
    for term in (TERMS[name] for name in _names(cfg) if training or TERMS[name].in_validation):
        if not (issubclass(term, FunctionTerm) or term.__module__.startswith("fairseq_ext.")):
            return  # a user's term may read text without saying so
        used += term.text_flags(term.config and read_flags(term.config, cfg))
    if "generation_post_process" not in used:
        yield "generation_post_process", "without --report-generation or mrt; leave it out"
    if "bleu_tokenize" not in used:
        yield "bleu_tokenize", "without --report-generation bleu or --mrt-metric bleu; leave it out"

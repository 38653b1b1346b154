"""`fused_<name>` where we have no drop-in for it: its own code, as a likelihood of ours."""

import inspect
import logging
from functools import cache, partial, update_wrapper
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY

from ..adapters.trainer import BESIDE
from ..compat.presets import CRITERIONS, PREFIX
from ._base import Criterion
from ._deferring import Deferring
from ._foreign import Foreign
from ._foreign_flags import add_our_args, offered, our_config, their_config, with_our_flags
from ._known_stock import is_known_stock
from ._likelihood import Likelihood

logger = logging.getLogger(__name__)


def _with_model_first(way: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args and "model" in kwargs:
        args = (kwargs.pop("model"),)
    return way(method, *args, **kwargs)


def _takes_a_model(method: Any) -> bool:
    return inspect.isfunction(method) and method.__code__.co_varnames[:2] == ("self", "model")


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("fairseq_ext.")


def _gains_our_flags(kind: type) -> bool:
    return not (issubclass(kind, Likelihood) or _is_built_in(kind))


def _reduce_metrics(original: Any, logging_outputs: Any, criterion: Any) -> Any:
    """fairseq asks the criterion's class, which knows nothing of our statistics."""
    foreign = vars(criterion).get(BESIDE)
    if foreign is None or not foreign.statistics:
        return original(logging_outputs, criterion)
    return foreign.reduce(logging_outputs, lambda x: original(x, criterion), criterion.training)


def _fuse(criterion: Any, cfg: Any) -> Any:
    """It keeps its class, which its code may look at. Only this instance's methods change."""
    kind, task = type(criterion), getattr(criterion, "task", None)
    foreign = Foreign(our_config(cfg, criterion), criterion) if _gains_our_flags(kind) else None
    ways: dict[str, Any] = {}
    # A subclass of our `Criterion` has the trainer's care already.
    if foreign and (foreign.statistics or not isinstance(criterion, Criterion)):
        vars(criterion)[BESIDE], deferring = foreign, foreign.deferring
        names = [x for x in dir(kind) if _takes_a_model(inspect.getattr_static(kind, x, None))]
        ways = dict.fromkeys(() if isinstance(criterion, Criterion) else names, deferring.method)
        ways["forward"] = foreign.around_forward
        if foreign.statistics and "reduce_metrics" not in vars(task):
            vars(task)["reduce_metrics"] = partial(_reduce_metrics, foreign.task.reduce_metrics)
    elif not _is_built_in(kind):
        ways["compute"] = Deferring(criterion, task).method
    for name, way in ways.items():
        method = getattr(criterion, name)
        vars(criterion)[name] = update_wrapper(partial(_with_model_first, way, method), method)
    return criterion


def unfuse(criterion: Any) -> None:
    """Make a `fused_<name>` defer nothing, as its `<name>` does."""
    for value in vars(criterion).values():
        if isinstance(value, partial) and value.func is _with_model_first:
            owner = value.args[0].__self__
            getattr(owner, "deferring", owner).is_on = False


@cache
def _say_no_drop_in(name: str) -> None:
    logger.info(
        f"this fairseq's {name} is not one that our drop-in is known to equal, so {PREFIX}{name} "
        "runs its own code with the logits deferred"
    )


def _fused_class(name: str, original: Any) -> type:
    """It only stands in the registry. What it builds is an instance of `original`."""

    def announce() -> None:
        if PREFIX + name in CRITERIONS:
            _say_no_drop_in(name)

    def add_args(parser: Any) -> Any:
        announce()
        if _gains_our_flags(original):
            add_our_args(parser, original)
        return original.add_args(parser)

    def build_criterion(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        announce()
        own = their_config(cfg, config) if _gains_our_flags(original) else cfg
        return _fuse(original.build_criterion(own, *args, **kwargs), cfg)

    def own_flags(task_class: type | None) -> list[str]:
        flags = offered(original)
        return [x for x in Foreign._own_flags(task_class) if x in flags]

    def check_validation(stored: Any, given: Any, task_class: type | None) -> None:
        flags = offered(original)
        stored, given = ({x: y[x] for x in flags if x in y} for y in (stored, given))
        Foreign._check_validation(stored, given, task_class)

    config = CRITERION_DATACLASS_REGISTRY.get(name)
    own = {
        "__module__": original.__module__,
        "__doc__": original.__doc__,
        "__new__": lambda _, *args, **kwargs: _fuse(original(*args, **kwargs), None),
        "add_args": staticmethod(add_args),
        "build_criterion": staticmethod(build_criterion),
        "fuses": original,
    }
    if _gains_our_flags(original):
        own["_own_flags"] = staticmethod(own_flags)
        own["_check_validation"] = staticmethod(check_validation)
    return type(original)(original.__name__, (original,), own)


def is_generated(name: str) -> bool:
    return "fuses" in vars(CRITERION_REGISTRY.get(name, object))


def _needs_fused_name(name: str, original: type) -> bool:
    if is_generated(name) or (name in CRITERIONS and name.startswith(PREFIX)):
        return False
    if (taken := CRITERION_REGISTRY.get(PREFIX + name)) is None:
        return True
    if is_generated(PREFIX + name):
        return taken.fuses is not original
    is_drop_in = taken.__module__.startswith(f"{__package__}.")
    return is_drop_in and not is_known_stock(original)


def add_fused_names() -> None:
    for name, original in list(CRITERION_REGISTRY.items()):
        fused, config = PREFIX + name, CRITERION_DATACLASS_REGISTRY.get(name)
        if _needs_fused_name(name, original):
            # Not through `register_criterion`, which refuses a second class of one name.
            CRITERION_REGISTRY[fused] = _fused_class(name, original)
            CRITERION_DATACLASS_REGISTRY.pop(fused, None)
        if is_generated(fused) and config:
            extended = with_our_flags(config) if _gains_our_flags(original) else config
            CRITERION_DATACLASS_REGISTRY[fused] = extended

"""`fused_<name>` where we have no drop-in for it: its own code, run with the logits deferred."""

import inspect
import logging
from functools import cache, partial, update_wrapper
from threading import get_ident
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from hydra.core.config_store import ConfigStore
from torch import nn

from ..adapters.heads import NO_PROJECTION, HeadFinder, HeadReport
from ..adapters.model import direct_gelu, inside_forward, replaced, unwrap
from ..adapters.speech import HubertHeads
from ..compat.presets import CRITERIONS, PREFIX
from ._base import Criterion
from ._known_stock import is_known_stock
from ._stock_loss import three_products

logger = logging.getLogger(__name__)

# Below this, a head that is of no dictionary's size is a length predictor or the like.
_FEWEST_CLASSES = 1000


class _Deferring:
    """What one criterion knows of the models that it has been given."""

    def __init__(self, task: Any) -> None:
        self._task, self._finder = task, HeadFinder(task, _FEWEST_CLASSES)
        self._report, self._speech = HeadReport(), HubertHeads()
        self._threads: set[int] = set()

    def __reduce__(self) -> Any:
        return _Deferring, (self._task,)

    def forward(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, model, *args, **kwargs)

        def inside(inner: Any) -> Any:
            with replaced(model, **({} if inner is model else {"forward": inner})):
                return self._run(inner, call, must_find=True)

        # A data-parallel wrapper would build the logits that came out of it.
        return inside_forward(model, {}, inside) if isinstance(model, nn.Module) else call()

    def other(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A task may call one in place of `forward`, and it may start the backward pass itself."""
        return self._run(model, partial(method, model, *args, **kwargs))

    def _run(self, model: Any, call: Any, must_find: bool = False) -> Any:
        if get_ident() in self._threads or not isinstance(model, nn.Module):
            return call()
        model = unwrap(model)
        self._threads.add(get_ident())
        try:
            with (
                direct_gelu(model),
                three_products(),
                self._speech.lean(model) as is_speech,
                self._finder.deferring(model) as deferrals,
            ):
                result = call()
        finally:
            self._threads.remove(get_ident())
        heads = self._finder.heads(model, deferrals)
        # A head that is built in one of its passes is not fused.
        built = {head.site for head in heads if head.built_by}
        for head in (head for head in heads if head.built_by or head.site not in built):
            self._report.say(model, None, head, getattr(call.func, "__self__", None))
        if must_find and not (heads or is_speech or self._finder.is_pausing(model)):
            self._report.say(model, NO_PROJECTION)
        return result


def _with_model_first(way: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args and "model" in kwargs:
        args = (kwargs.pop("model"),)
    return way(method, *args, **kwargs)


def _takes_a_model(method: Any) -> bool:
    return inspect.isfunction(method) and method.__code__.co_varnames[:2] == ("self", "model")


def _fuse(criterion: Any) -> Any:
    """It keeps its class, which its code may look at. Only this instance's methods change."""
    kind, deferring = type(criterion), _Deferring(getattr(criterion, "task", criterion))
    if not isinstance(criterion, Criterion):
        names = [x for x in dir(kind) if _takes_a_model(inspect.getattr_static(kind, x, None))]
        ways = dict.fromkeys(names, deferring.other) | {"forward": deferring.forward}
    else:
        ways = {} if kind.__module__.startswith("fairseq_ext.") else {"compute": deferring.other}
    for name, way in ways.items():
        method = getattr(criterion, name)
        vars(criterion)[name] = update_wrapper(partial(_with_model_first, way, method), method)
    return criterion


def unfuse(criterion: Any) -> None:
    """Make a `fused_<name>` its `<name>` again."""
    for name, value in list(vars(criterion).items()):
        if isinstance(value, partial) and value.func is _with_model_first:
            del vars(criterion)[name]


@cache
def _say_no_drop_in(name: str) -> None:
    logger.info(
        f"this fairseq's {name} is not one that our drop-in is known to equal, so {PREFIX}{name} "
        "runs its own code with the logits deferred, and has its flags and none of ours"
    )


def _fused_class(name: str, original: Any) -> type:
    """It only stands in the registry. What it builds is an instance of `original`."""

    def announce() -> None:
        if PREFIX + name in CRITERIONS:
            _say_no_drop_in(name)

    def add_args(parser: Any) -> Any:
        announce()
        return original.add_args(parser)

    def build(make: Any, *args: Any, **kwargs: Any) -> Any:
        announce()
        return _fuse(make(*args, **kwargs))

    own = {
        "__module__": original.__module__,
        "__doc__": original.__doc__,
        "__new__": lambda _, *args, **kwargs: build(original, *args, **kwargs),
        "add_args": staticmethod(add_args),
        "build_criterion": partial(build, original.build_criterion),
        "fuses": original,
    }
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
        if _needs_fused_name(name, original):
            # Not through `register_criterion`, which refuses a second class of one name.
            CRITERION_REGISTRY[fused := PREFIX + name] = _fused_class(name, original)
            CRITERION_DATACLASS_REGISTRY.pop(fused, None)
            if config := CRITERION_DATACLASS_REGISTRY.get(name):
                CRITERION_DATACLASS_REGISTRY[fused], node = config, config()
                node._name = fused
                ConfigStore.instance().store(fused, node, group="criterion", provider="fairseq")

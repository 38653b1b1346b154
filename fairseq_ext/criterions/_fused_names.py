"""`fused_<name>` for every other criterion: its own code, run with the logits deferred."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from hydra.core.config_store import ConfigStore
from torch import nn

from ..adapters.heads import NO_PROJECTION, HeadFinder
from ..adapters.model import inside_forward, replaced, unwrap
from ..adapters.speech import HubertHeads
from ..compat.presets import CRITERIONS, PREFIX
from ._base import Criterion

# Below this, a head that is of no dictionary's size is a length predictor or the like.
_FEWEST_CLASSES = 1000


class _Deferring:
    """What one criterion knows of the models that it has been given."""

    def __init__(self, task: Any) -> None:
        self._finder, self._speech = HeadFinder(task, _FEWEST_CLASSES), HubertHeads()
        self._running = False

    @classmethod
    def of(cls, criterion: Any) -> "_Deferring":
        if "_fairseq_ext" not in vars(criterion):
            criterion._fairseq_ext = cls(getattr(criterion, "task", criterion))
        return criterion._fairseq_ext

    def run(self, model: Any, call: Callable[[], Any], must_find: bool = False) -> Any:
        if self._running or not isinstance(model, nn.Module):
            return call()
        self._running, model = True, unwrap(model)
        try:
            with self._speech.lean(model) as is_speech, self._finder.deferring(model) as deferrals:
                result = call()
        finally:
            self._running = False
        for outcome in self._finder.outcomes(model, deferrals):
            if outcome != NO_PROJECTION or (must_find and not is_speech):
                self._finder.report(model, outcome)
        return result


def _forward(method: Any) -> Any:
    @wraps(method)
    def forward(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, self, model, *args, **kwargs)

        def inside(inner: Any) -> Any:
            with replaced(model, **({} if inner is model else {"forward": inner})):
                return _Deferring.of(self).run(inner, call, must_find=True)

        # A data-parallel wrapper would build the logits that came out of it.
        return inside_forward(model, {}, inside) if isinstance(model, nn.Module) else call()

    return forward


def _other(method: Any) -> Any:
    """A task may call one in place of `forward`, and it may start the backward pass itself."""

    @wraps(method)
    def other(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return _Deferring.of(self).run(model, partial(method, self, model, *args, **kwargs))

    return other


def _takes_a_model(method: Any) -> bool:
    return inspect.isfunction(method) and method.__code__.co_varnames[:2] == ("self", "model")


def _fused_class(original: Any) -> type:
    own = {"__module__": original.__module__, "__doc__": original.__doc__, "fuses": original}
    if not issubclass(original, Criterion):
        methods = {name: inspect.getattr_static(original, name, None) for name in dir(original)}
        own |= {name: _other(x) for name, x in methods.items() if _takes_a_model(x)}
        own["forward"] = _forward(original.forward)
    elif not original.__module__.startswith("fairseq_ext."):
        own["compute"] = _other(original.compute)
    # The trainer keeps a run's optimiser state only if the class's name is unchanged.
    return type(original)(original.__name__, (original,), own)


def is_generated(name: str) -> bool:
    return "fuses" in vars(CRITERION_REGISTRY.get(name, object))


def add_fused_names() -> None:
    for name, original in list(CRITERION_REGISTRY.items()):
        fused = PREFIX + name
        if fused in CRITERION_REGISTRY or is_generated(name):
            continue
        if name in CRITERIONS and name.startswith(PREFIX):
            continue
        # Not through `register_criterion`, which refuses a second class of one name.
        CRITERION_REGISTRY[fused] = _fused_class(original)
        if config := CRITERION_DATACLASS_REGISTRY.get(name):
            CRITERION_DATACLASS_REGISTRY[fused], node = config, config()
            node._name = fused
            ConfigStore.instance().store(fused, node, group="criterion", provider="fairseq")

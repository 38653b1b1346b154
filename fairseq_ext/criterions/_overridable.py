"""Letting a subclass keep a name that the base class also uses."""

from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, TypeVar, cast

from torch import nn

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class overridable(Generic[T]):
    """A property that a subclass may replace by an attribute, module, parameter or buffer.

    `nn.Module` looks the last three up only if the class has no such name. But a criterion may
    well have a `head` or a `step` of its own.
    """

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get, self.__doc__ = get, get.__doc__

    def __get__(self, module: Any, owner: type | None = None) -> T:
        if module is None:
            return cast(T, self._get)
        for table in ("_modules", "_parameters", "_buffers"):
            if self._get.__name__ in (entries := vars(module).get(table, {})):
                return entries[self._get.__name__]
        return self._read(module)

    def _read(self, module: Any) -> T:
        return self._get(module)


class _OverridableMethod(overridable[Any]):
    def _read(self, module: Any) -> Any:
        return MethodType(self._get, module)


def overridable_method(method: F) -> F:
    return cast(F, _OverridableMethod(method))


class OverridableNames(nn.Module):
    """torch refuses to register a parameter or buffer under a name that it can already read."""

    _OVERRIDABLE = ("head", "step")

    def register_buffer(self, name: str, *args: Any, **kwargs: Any) -> None:
        if name in self._OVERRIDABLE:
            self._buffers.setdefault(name, None)
        super().register_buffer(name, *args, **kwargs)

    def register_parameter(self, name: str, *args: Any, **kwargs: Any) -> None:
        if name in self._OVERRIDABLE:
            self._parameters.setdefault(name, None)
        super().register_parameter(name, *args, **kwargs)

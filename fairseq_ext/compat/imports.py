"""Running code around the import of fairseq's and hydra's modules, and no others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

WATCHED_PACKAGES = ("fairseq", "fairseq_cli", "hydra")


class Repair(NamedTuple):
    name: str
    modules: tuple[str, ...]
    apply: Callable[[ModuleType], bool]
    """Returns whether it changed anything."""


def is_watched(module_name: str) -> bool:
    return module_name.partition(".")[0] in WATCHED_PACKAGES


def source_has(code: Any, text: str) -> bool:
    """Several different fairseqs carry one version number, so a fault is known by its code."""
    import inspect

    return text in inspect.getsource(code)


@contextmanager
def lent(module: Any, names: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, `module` has those of `names` that it lacks."""
    lacking = names.keys() - vars(module).keys()
    vars(module).update({name: names[name] for name in lacking})
    try:
        yield
    finally:
        for name in lacking:
            del vars(module)[name]


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function by the decorated one, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def replacement(*args: Any, **options: Any) -> Any:
            return wrapper(original, *args, **options)

        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(replacement) if is_static else replacement)

    return replace


class Overlay:
    """A module or class with a few attributes replaced, to stand in for it inside one module."""

    def __init__(self, module: object, **replacements: object) -> None:
        vars(self).update(replacements, _overlaid=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)


class Watcher:
    """An import finder that leaves the finding to the others and wraps the loader."""

    is_fairseq_ext_watcher = True

    def __init__(self) -> None:
        self.installed = False
        self.applied: set[str] = set()
        self.misfits: dict[str, Exception] = {}
        self.while_importing: list[Callable[[str], AbstractContextManager[None]]] = []
        self._actions: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._searching: set[str] = set()

    def after_import(self, name: str, action: Callable[[ModuleType], object]) -> None:
        if sys.modules.get(name) is not None:
            action(sys.modules[name])
        else:
            self._actions.setdefault(name, []).append(action)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not is_watched(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: Any) -> None:
        # Resource readers look the loader's class up, so the module must carry the real one.
        module.__loader__ = module.__spec__.loader = loader
        with ExitStack() as repairs:
            for repair in self.while_importing:
                repairs.enter_context(repair(module.__name__))
            loader.exec_module(module)
        for action in self._actions.pop(module.__name__, ()):
            action(module)


class _Loader:
    def __init__(self, loader: Any, watcher: Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._watcher.execute(self._loader, module)


def watcher() -> Watcher:
    """The process's one watcher, whichever copy of this package made it."""
    finders: list[Any] = sys.meta_path
    for finder in finders:
        if hasattr(finder, "is_fairseq_ext_watcher"):
            return finder
    finders.insert(0, Watcher())
    return finders[0]

"""Repairs for changes in Python itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any, Optional, Union, get_args, get_origin

from .imports import Overlay, is_watched


@contextmanager
def hashable_dataclasses(_importing: str = "") -> Iterator[None]:
    """Give `__hash__` to the dataclasses of fairseq and hydra, and their subclasses, in this block.

    Both use dataclass instances as defaults, which Python 3.11 accepts only if they are hashable.
    The function is private, but a module imported meanwhile would keep a replaced `dataclass`.
    """
    import dataclasses

    original = vars(dataclasses)["_process_class"]
    if original.__module__ == __name__:
        yield
        return

    def process_class(*args: Any, **kwargs: Any) -> type:
        cls = original(*args, **kwargs)
        if cls.__hash__ is None and any(is_watched(base.__module__) for base in cls.__mro__):
            cls.__hash__ = object.__hash__
        return cls

    vars(dataclasses)["_process_class"] = process_class
    try:
        yield
    finally:
        vars(dataclasses)["_process_class"] = original


@contextmanager
def typing_io(_importing: str) -> Iterator[None]:
    """Provide `typing.io`, which Python 3.13 removed and hydra's parser imports."""
    import typing

    if "typing.io" in sys.modules:
        yield
        return
    sys.modules["typing.io"] = typing
    try:
        yield
    finally:
        del sys.modules["typing.io"]


def read_optional_types(module: ModuleType) -> bool:
    """fairseq knows `Optional[int]` by its text, which in Python 3.14 is `int | None`."""
    interpret = module.interpret_dc_type
    if interpret(Optional[int]) is int:  # noqa: UP045
        return False

    @wraps(interpret)
    def interpret_dc_type(kind: Any) -> Any:
        optional = get_origin(kind) is Union and type(None) in get_args(kind)
        return get_args(kind)[0] if optional else interpret(kind)

    vars(module)["interpret_dc_type"] = interpret_dc_type
    return True


def fork_loader_workers(module: ModuleType) -> bool:
    """Workers that are not forked import everything and pickle the data, whenever they start.

    That is Python 3.14's default, and a rank that fairseq has spawned inherits spawning.
    """
    if sys.platform != "linux":
        return False
    import multiprocessing

    # A spawned rank imports fairseq while it still has its launcher's method.
    torch, chosen = module.torch, multiprocessing.get_start_method(allow_none=True)

    def is_unintended(method: str | None) -> bool:
        if method == "spawn":
            return chosen != "spawn" and multiprocessing.parent_process() is not None
        return method == "forkserver" and sys.version_info >= (3, 14)

    def make_loader(*args: Any, **options: Any) -> Any:
        if options.get("num_workers") and is_unintended(multiprocessing.get_start_method()):
            options.setdefault("multiprocessing_context", "fork")
        return torch.utils.data.DataLoader(*args, **options)

    data = Overlay(torch.utils.data, DataLoader=make_loader)
    vars(module)["torch"] = Overlay(torch, utils=Overlay(torch.utils, data=data))
    return True

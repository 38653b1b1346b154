"""Replacing an attribute for as long as any thread needs that."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

_lock = RLock()
_users: dict[tuple[int, str], tuple[int, Any]] = {}
"""For each patch, how many need it, and what its owner had under that name."""


def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Put `wrap(attribute)` in its place, unless that is there. Returns what undoes this."""
    with _lock:
        count, own = _users.get((id(owner), name), (0, vars(owner).get(name)))
        if not count:
            setattr(owner, name, wrap(getattr(owner, name)))
        _users[id(owner), name] = count + 1, own
    return partial(_undo, owner, name)


def _undo(owner: Any, name: str) -> None:
    with _lock:
        count, own = _users.pop((id(owner), name))
        if count > 1:
            _users[id(owner), name] = count - 1, own
        elif own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)

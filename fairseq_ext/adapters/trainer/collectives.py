"""Whether someone else's criterion starts collectives, so that no rank can skip a batch alone."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch.distributed as dist

_COLLECTIVE = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_scatter|^(broadcast(_object.*)?|barrier|i?send|i?recv)$",
    re.IGNORECASE,
)
_NOT_READ = ("torch", "builtins", "numpy", "fairseq_ext", "omegaconf", "logging")


def collectives_started() -> int:
    """By this rank so far, in all of its groups."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups: Any = dist.distributed_c10d._world.pg_map
    total = 0
    for group in groups:
        with suppress(RuntimeError):  # back ends such as MPI do not count
            total += group._get_sequence_number_for_group()
    return total


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _referred_to(function: FunctionType, names: set[str]) -> Iterator[Any]:
    for value in (function.__globals__[name] for name in names & function.__globals__.keys()):
        if isinstance(value, ModuleType):
            yield from (vars(value)[name] for name in names & vars(value).keys())
        else:
            yield value


def names_a_collective(classes: list[type]) -> bool:
    """In their methods, or in what those call. A rare one would be seen to run only too late."""
    waiting: list[Any] = [base for kind in classes for base in kind.__mro__]
    seen: set[Any] = set()
    while waiting:
        thing = waiting.pop()
        thing = thing.__func__ if isinstance(thing, staticmethod | classmethod) else thing
        if not isinstance(thing, type | FunctionType) or thing in seen:
            continue
        seen.add(thing)
        if str(thing.__module__).partition(".")[0] in _NOT_READ:
            continue
        if isinstance(thing, type):
            waiting += vars(thing).values()
            continue
        names = set(_names(thing.__code__))
        if any(map(_COLLECTIVE.search, names)):
            return True
        waiting += [inspect.unwrap(thing), *_referred_to(thing, names)]
    return False

"""Keeping `torch.compile` out of a function."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_compiled(function: _Function) -> _Function:
    """Make `torch.compile` break its graph here, and leave `function` and its callees alone."""
    # Unlike torch.compiler.disable, this does not import the compiler until it is called.
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The import takes a second and 150 MB, and without it nothing can be compiling.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(_Function, call)

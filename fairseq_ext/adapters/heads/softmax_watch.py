"""Finding the logits behind a model's log-probabilities, by what it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...functional import version_of

Normalize = Callable[[Any], Tensor]
"""From a model's output to its log-probabilities."""


class _SoftmaxWatch(TorchFunctionMode):
    """Notes the latest log-softmax. No values are compared, so nothing waits for a GPU."""

    latest: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "log_softmax" and args:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            if dim in (-1, result.dim() - 1):
                self.latest = args[0], result, version_of(result)
        return result


def scores_of(output: Any, normalize: Normalize | None, wants_logits: bool) -> tuple[Tensor, bool]:
    """And whether they are log-probabilities, which a model may make with no log-softmax."""
    if normalize is None:
        return output[0], False
    if not wants_logits:
        return normalize(output), True
    with _SoftmaxWatch() as watch:
        log_probs = normalize(output)
    logits, result, version = watch.latest or (None, None, None)
    if logits is not None and log_probs is result and version_of(log_probs) == version:
        return logits, False
    return log_probs, True

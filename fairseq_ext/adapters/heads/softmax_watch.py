"""Finding the logits behind a model's log-probabilities, by what it computes."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class SoftmaxWatch(TorchFunctionMode):
    """Notes the latest log-softmax. No values are compared, so nothing waits for a GPU."""

    _latest: tuple[Tensor, Tensor, int] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "log_softmax" and args:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            if dim in (-1, result.dim() - 1):
                self._latest = args[0], result, _version(result)
        return result

    def logits_of(self, log_probs: Tensor) -> Tensor | None:
        """None unless `log_probs` are that log-softmax, as it was made."""
        if self._latest is None:
            return None
        logits, result, version = self._latest
        return logits if log_probs is result and _version(result) == version else None

"""A placeholder for logits that have not been made, which refuses any use but a log-softmax."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...functional import Projection, not_compiled

_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda")
_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
}
_ADD = {torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__}
_LOG_SOFTMAX = {F.log_softmax, torch.log_softmax, Tensor.log_softmax}


class NotFusable(BaseException):
    """Not an `Exception`, so that no handler in a model can swallow it."""


class Deferral:
    """One pass of a model with its projection left out.

    Args:
        thorough: compare the weight's values, to notice a change that leaves no other trace.
    """

    def __init__(self, thorough: bool = False) -> None:
        self.finished = False
        self._grad_enabled, self._thorough = torch.is_grad_enabled(), thorough
        self._watched: list[tuple[Tensor, tuple[int, int], Tensor | None]] = []

    def placeholder(self, projection: Projection, call: Any = None) -> DeferredLogits:
        """`call` is handed back with the projection, to tell apart runs of an output layer."""
        self.check_grad_mode()
        for tensor in projection.tensors:
            if tensor is None or any(tensor is watched for watched, *_ in self._watched):
                continue
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                raise NotFusable(
                    f"its projection works on a special tensor, {type(tensor).__name__}"
                )
            compared = self._thorough and tensor is not projection.views[0]
            copy = tensor.detach().clone() if compared else None
            self._watched.append((tensor, _identity(tensor), copy))
        return DeferredLogits.of(_Deferred(self, projection, call, projection.logit_dtype()))

    def check_grad_mode(self) -> None:
        if torch.is_grad_enabled() != self._grad_enabled:
            raise NotFusable("its output layer runs under a checkpoint, or without gradients")

    def result(self, logits: Any, *, normalized: bool) -> tuple[Projection, Any]:
        """The projection and the call behind `logits`, if projecting later gives the same."""
        if not isinstance(logits, DeferredLogits) or logits.deferred.normalized != normalized:
            raise NotFusable("its logits are not a linear map made in its output_layer method")
        projection = logits.deferred.projection
        if projection.logit_dtype() != logits.deferred.product_dtype:
            raise NotFusable("its projection switches autocast on or off")
        for tensor, identity, copy in self._watched:
            if _identity(tensor) != identity or not (copy is None or tensor.equal(copy)):
                raise NotFusable("it changes the projection's weight or input after using it")
        return projection, logits.deferred.call

    def finish(self) -> None:
        self.finished = True
        self._watched = []


def _identity(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


@dataclass(frozen=True)
class _Deferred:
    deferral: Deferral
    projection: Projection
    call: Any
    product_dtype: torch.dtype
    widened: bool = False
    normalized: bool = False


class DeferredLogits(Tensor):
    """Has the logits' shape and no storage."""

    deferred: _Deferred

    @classmethod
    def of(cls, deferred: _Deferred) -> DeferredLogits:
        features, dtype = deferred.projection.views[0], deferred.product_dtype
        nan = features.new_full((), torch.nan, dtype=torch.float32 if deferred.widened else dtype)
        logits = nan.expand(*features.shape[:-1], deferred.projection.width).as_subclass(cls)
        logits.deferred = deferred
        return logits

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        logits = next(x for x in tree_leaves((args, kwargs)) if type(x) is cls)
        deferred = logits.deferred
        if deferred.deferral.finished:
            raise RuntimeError(
                "the model's logits were never built, since its head is fused; use the head's "
                "features and weight, or give the model a fused_head method that returns None"
            )
        deferred.deferral.check_grad_mode()
        if func is Tensor.contiguous:
            return logits
        if func is Tensor.float:
            return cls.of(replace(deferred, widened=True))
        if func in _LOG_SOFTMAX:
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            if dim in (-1, logits.dim() - 1):
                return cls.of(replace(deferred, normalized=True))
        if func in _ADD and not kwargs and len(args) == 2:
            bias = args[1] if args[0] is logits else args[0]
            if _is_bias(bias, deferred):
                projection = replace(deferred.projection, bias=bias)
                return deferred.deferral.placeholder(projection, deferred.call)
        name = getattr(getattr(func, "__self__", func), "__name__", None) or func
        raise NotFusable(f"the model uses its logits' {name}")


def _is_bias(value: Any, deferred: _Deferred) -> bool:
    """RoBERTa adds its bias after the product."""
    projection = deferred.projection
    return (
        projection.bias is None
        and not (deferred.widened or deferred.normalized)
        and type(value) in (Tensor, nn.Parameter)
        and value.shape == (projection.width,)
        and value.is_floating_point()
        and Projection((value,), projection.weight).logit_dtype() == deferred.product_dtype
    )


class DeferProjection(TorchFunctionMode):
    """Makes an `F.linear` onto the vocabulary return a placeholder."""

    def __init__(self, deferral: Deferral, vocab_size: int, call: Any = None) -> None:
        super().__init__()
        self._deferral, self._vocab_size, self._call = deferral, vocab_size, call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and DeferredLogits not in types:
            named = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
            weight, bias = named["weight"], named.get("bias")
            if self._is_projection(weight) and (bias is None or bias.shape == weight.shape[:1]):
                projection = Projection((named["input"],), weight, bias)
                return self._deferral.placeholder(projection, self._call)
        return func(*args, **kwargs)

    def _is_projection(self, weight: Tensor) -> bool:
        if weight.dim() != 2:
            return False
        # A projection may be padded. With few classes, a square transform is wider than it is.
        outputs, inputs = weight.shape
        return outputs == self._vocab_size or outputs > max(self._vocab_size, inputs)


def hide_from_compiler() -> None:
    """`torch.compile` would inspect a placeholder as a tensor, which counts as a use of it."""
    dynamo: Any = sys.modules.get("torch._dynamo.config")
    if hasattr(dynamo, "nontraceable_tensor_subclasses"):
        dynamo.nontraceable_tensor_subclasses.add(DeferredLogits)

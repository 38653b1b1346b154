"""Running a model up to, but not through, its projection onto the vocabulary.

No model class is taken on trust. The projection's `F.linear` returns a placeholder, and the head
counts as fusable only if that comes out of `forward` and `get_normalized_probs` with nothing done
to it but a log-softmax. Any other use aborts the pass, which is repeated with real logits.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from fairseq import utils
from fairseq.models import FairseqDecoder
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..functional import Head, not_compiled
from .wrappers import replaced, uncompiled

logger = logging.getLogger(__name__)

_METADATA = {
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_KEEPS_VALUES = {Tensor.float, Tensor.contiguous}
_LOG_SOFTMAX = {F.log_softmax, torch.log_softmax, Tensor.log_softmax}


class _NotFusable(BaseException):
    """Not an `Exception`, so that no handler in a model can swallow it."""


class _DeferredLogits(Tensor):
    """Has the logits' shape and no storage."""

    head: Head
    normalised: bool

    @classmethod
    def of(cls, head: Head, normalised: bool = False) -> _DeferredLogits:
        shape = (*head.views[0].shape[:-1], head.width)
        logits = head.views[0].new_full((), torch.nan).expand(shape).as_subclass(cls)
        logits.head, logits.normalised = head, normalised
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        if func in _KEEPS_VALUES:
            return args[0]
        if func in _LOG_SOFTMAX and args:
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            if dim in (-1, args[0].dim() - 1):
                return cls.of(args[0].head, normalised=True)
        raise _NotFusable(f"the model applies {getattr(func, '__name__', func)} to its logits")


class _DeferProjection(TorchFunctionMode):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self._vocab_size = vocab_size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            named = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
            features, weight = named["input"], named["weight"]
            if len(weight) >= self._vocab_size and not isinstance(features, _DeferredLogits):
                return _DeferredLogits.of(Head((features,), weight, named.get("bias")))
        return func(*args, **kwargs)


def _run_deferred(model: Any, net_input: Mapping[str, Any]) -> tuple[Head, Any]:
    decoder = uncompiled(getattr(model, "decoder", None))
    # A decoder in a wrapper of its own, as under FSDP, loses its weight when its forward ends.
    if not isinstance(decoder, FairseqDecoder) or decoder.dictionary is None:
        raise _NotFusable("the model has no plain fairseq decoder")
    if getattr(decoder, "adaptive_softmax", None) is not None:
        raise _NotFusable("the model uses an adaptive softmax")
    output_layer: Callable[..., Tensor] = decoder.output_layer

    @not_compiled
    def deferred_output_layer(*args: Any, **kwargs: Any) -> Tensor:
        with _DeferProjection(len(decoder.dictionary)):
            return output_layer(*args, **kwargs)

    with replaced(decoder, "output_layer", deferred_output_layer):
        net_output = model(**net_input)
    log_probs = model.get_normalized_probs(net_output, log_probs=True)
    if not (isinstance(log_probs, _DeferredLogits) and log_probs.normalised):
        raise _NotFusable("its logits are not a linear map made in decoder.output_layer")
    return log_probs.head, net_output


class HeadReader:
    """Runs one model and returns its head: features and projection if possible, else logits."""

    def __init__(self, role: str = "model", needs_raw_logits: bool = False) -> None:
        self._role = role
        self._needs_raw_logits = needs_raw_logits
        self._fusable = True
        self._announced = False

    def __call__(self, model: Any, net_input: Mapping[str, Any]) -> tuple[Head, Any]:
        """Returns the head and the model's own output."""
        if self._fusable:
            random_state = utils.get_rng_state()
            try:
                result = _run_deferred(model, net_input)
            except _NotFusable as reason:
                logger.warning(f"the {self._role}'s head takes the logits path: {reason}")
                self._fusable = False
                utils.set_rng_state(random_state)
            else:
                if not self._announced:
                    logger.info(f"the {self._role}'s head is fused: no logits matrix is built")
                    self._announced = True
                return result
        net_output = model(**net_input)
        log_probs = _log_probabilities(model, net_output)
        if self._needs_raw_logits:
            return Head((_raw_logits(net_output, log_probs),)), net_output
        return Head((log_probs,)), net_output


def _log_probabilities(model: Any, net_output: Any) -> Tensor:
    adaptive: Any = getattr(getattr(model, "decoder", None), "adaptive_softmax", None)
    with ExitStack() as hooks:
        if hasattr(adaptive, "lsm"):
            # The adaptive softmax adds to a log-softmax in place, which breaks its backward pass.
            lsm = adaptive.lsm
            hooks.enter_context(lsm.register_forward_hook(lambda _, __, output: output.clone()))
        return model.get_normalized_probs(net_output, log_probs=True)


def _raw_logits(net_output: Any, log_probs: Tensor) -> Tensor:
    logits = net_output[0] if isinstance(net_output, tuple | list) else net_output
    if isinstance(logits, Tensor) and logits.shape == log_probs.shape:
        first, expected = logits.flatten(0, -2)[:1], log_probs.flatten(0, -2)[:1]
        if torch.allclose(first.float().log_softmax(-1), expected.float(), atol=1e-2):
            return logits
    raise ValueError(
        "--z-loss needs a model whose probabilities are the softmax of its output; "
        "this one normalises in its own way, so set --z-loss 0"
    )

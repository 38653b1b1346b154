"""Running a model up to, but not through, its projection onto the vocabulary.

No model class is taken on trust. The projection's `F.linear` returns a placeholder, and the head is
fused only if that comes out of the model with nothing done to it but a log-softmax, and passes the
probe. Otherwise the pass is undone, and repeated with real logits.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from fairseq.models import FairseqDecoder, FairseqEncoder
from torch import Tensor

from ...functional import LOG_PROBS, LogProbs, Projection, not_compiled
from ..batches import Inputs
from ..model import communicates, is_teacher, replaced, uncompiled
from .placeholder import DeferProjection, Deferral, NotFusable, hide_from_compiler
from .probe import probe
from .snapshot import Snapshot
from .softmax_watch import SoftmaxWatch
from .write_guard import WriteGuard, guarding_whole_pass

logger = logging.getLogger(__name__)


class Pass(NamedTuple):
    features: Tensor
    weight: Tensor | LogProbs | None
    bias: Tensor | None
    output: Any
    target: Tensor
    reading: Any


class Wanted(NamedTuple):
    first_output: bool
    """Score the model's first output, as `masked_lm` does, and not its log-probabilities."""
    logits: bool | None
    """Where the head is not fused, whether to give logits; with None, if the model has any."""
    read: Callable[[Any], Any] | None
    projection: Any = None
    """The module that is the output layer, in a model that has no such method."""
    normalize: Callable[[Any], Tensor] | None = None
    """Stands in for the model's `get_normalized_probs`."""

    def log_probs(self, model: Any, output: Any) -> Tensor:
        return self.normalize(output) if self.normalize else _log_probabilities(model, output)

    def reading(self, output: Any) -> Any:
        return None if self.read is None else self.read(output)


@dataclass
class _Verdict:
    with_buffers: list[Any]
    """The modules to restore if a later batch is the first not to fuse. All would take too long."""
    fusable: bool = True
    probed: set[tuple[bool, bool]] = field(default_factory=set)
    """In which modes: training or not, with gradients or not."""


def _owner_of_output_layer(model: Any) -> Any:
    decoder = getattr(model, "decoder", None)
    owner = uncompiled(getattr(model, "encoder", None) if decoder is None else decoder)
    # One in a wrapper of its own, as under FSDP, loses its weight when its forward ends.
    if not isinstance(owner, FairseqDecoder | FairseqEncoder) or owner.dictionary is None:
        raise NotFusable("it has no plain fairseq decoder")
    if not hasattr(owner, "output_layer"):
        raise NotFusable("it has no output_layer method")
    if getattr(owner, "adaptive_softmax", None) is not None:
        raise NotFusable("the model uses an adaptive softmax")
    return owner


class OutputLayerReader:
    """Runs models, each up to its projection if possible, and else to its log-probabilities."""

    def __init__(self) -> None:
        # A multilingual task hands the criterion a different model for each language pair.
        self._verdicts: WeakKeyDictionary[Any, _Verdict] = WeakKeyDictionary()
        self._said: set[str] = set()

    def __call__(
        self, model: Any, sample: Any, inputs: Inputs, wanted: Wanted, *, fuse: bool = True
    ) -> Pass:
        if model not in self._verdicts:
            # The model itself would keep its own entry alive.
            modules = [m for m in model.modules() if m is not model and list(m.buffers(False))]
            self._verdicts[model] = _Verdict(modules)
        verdict = self._verdicts[model]
        fuse = fuse and verdict.fusable
        if fuse and (fused := self._try_fused(model, sample, inputs, wanted, verdict)):
            return fused
        with inputs() as net_input:
            output = model(**net_input)
        rest = output, model.get_targets(sample, output), wanted.reading(output)
        if wanted.first_output:
            return Pass(output[0], None, None, *rest)
        watch = SoftmaxWatch()
        with nullcontext() if wanted.logits is False else watch:
            log_probs = wanted.log_probs(model, output)
        if (logits := watch.logits_of(log_probs)) is not None:
            return Pass(logits, None, None, *rest)
        if wanted.logits:
            raise ValueError(
                f"the criterion asks for logits, but {type(model).__name__} normalises in its own "
                "way, with no log-softmax at the end; leave out logits=True, and score its "
                "log-probabilities"
            )
        return Pass(log_probs, LOG_PROBS, None, *rest)

    def _try_fused(
        self, model: Any, sample: Any, inputs: Inputs, wanted: Wanted, verdict: _Verdict
    ) -> Pass | None:
        mode = (model.training, torch.is_grad_enabled())
        first = mode not in verdict.probed
        snapshot = Snapshot(model.modules() if first else [model, *verdict.with_buffers], first)
        deferral = Deferral(thorough=first and not hasattr(model, "fused_head"))
        try:
            result = _run_deferred(model, sample, inputs, deferral, wanted, first)
        except NotFusable as reason:
            self._say_once(model, logging.WARNING, f"takes the logits path: {reason}")
            verdict.fusable = False
            # A first batch shows how the model is built, which all ranks find together.
            if not first and communicates(model):
                raise RuntimeError(
                    "this rank alone must run the model a second time, which cannot be done with "
                    "a model that communicates, as a sharded one does. Its head cannot be fused, "
                    f"since {reason}. Give the model a fused_head method that returns None"
                ) from None
        else:
            self._say_once(model, logging.INFO, "is fused: no logits matrix is built")
            verdict.probed.add(mode)
            return result
        finally:
            deferral.finish()
        snapshot.restore()
        return None

    def _say_once(self, model: Any, level: int, text: str) -> None:
        message = f"the {'teacher' if is_teacher(model) else 'model'}'s head {text}"
        if message not in self._said:
            self._said.add(message)
            logger.log(level, message)


def _run_deferred(
    model: Any, sample: Any, inputs: Inputs, deferral: Deferral, wanted: Wanted, first: bool
) -> Pass:
    hide_from_compiler()
    if hasattr(model, "fused_head"):
        return _run_declared(model, sample, inputs, deferral, wanted)
    if wanted.projection is None:
        owner, name = _owner_of_output_layer(model), "output_layer"
        vocab_size = len(owner.dictionary)
    else:
        owner, name, vocab_size = wanted.projection, "forward", wanted.projection.out_features
    output_layer = getattr(owner, name)

    @not_compiled
    def deferred_output_layer(*args: Any, **kwargs: Any) -> Tensor:
        with WriteGuard(model), DeferProjection(deferral, vocab_size, call=(args, kwargs)):
            return output_layer(*args, **kwargs)

    # The guard is too slow for every operation of every batch.
    with guarding_whole_pass(model) if first else nullcontext():
        with replaced(owner, **{name: deferred_output_layer}), inputs() as net_input:
            output = model(**net_input)
        normalized = not wanted.first_output
        scores = wanted.log_probs(model, output) if normalized else output[0]
        rest = output, model.get_targets(sample, output), wanted.reading(output)
        projection, call = deferral.result(scores, normalized=normalized)
        if first:
            probe(model, output_layer, call, projection, vocab_size)
    return Pass(projection.views[0], projection.weight, projection.bias, *rest)


def _run_declared(
    model: Any, sample: Any, inputs: Inputs, deferral: Deferral, wanted: Wanted
) -> Pass:
    with inputs() as net_input:
        declared = model.fused_head(**net_input)
        if declared is None:
            raise NotFusable("its fused_head method returns None")
    if not isinstance(declared, tuple | list) or len(declared) not in (3, 4):
        raise ValueError(
            f"{type(model).__name__}.fused_head must return (features, weight, bias), "
            "(features, weight, bias, extra) or None"
        )
    features, weight, bias, *extra = declared
    output = (deferral.placeholder(Projection((features,), weight, bias)), *(extra or [None]))
    return Pass(
        features, weight, bias, output, model.get_targets(sample, output), wanted.reading(output)
    )


def _log_probabilities(model: Any, net_output: Any) -> Tensor:
    adaptive: Any = getattr(getattr(model, "decoder", None), "adaptive_softmax", None)
    with ExitStack() as hooks:
        if hasattr(adaptive, "lsm"):
            # The adaptive softmax adds to a log-softmax in place, which breaks its backward pass.
            lsm = adaptive.lsm
            hooks.enter_context(lsm.register_forward_hook(lambda _, __, output: output.clone()))
        return model.get_normalized_probs(net_output, log_probs=True)

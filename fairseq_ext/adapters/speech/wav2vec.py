"""wav2vec 2.0's logits from one product of frames and targets, and a gather of the sampled ones."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fairseq.models.wav2vec import Wav2Vec2Model
from torch import Tensor

from ...functional import all_cosines, equal_rows, not_compiled, paired_cosines, to_device
from ..model import replaced
from .head import CHECKED_FRAMES, Check, is_plain_glu

logger = logging.getLogger(__name__)


class Draw(NamedTuple):
    """Which rows of a pool of `[utterances × length, D]` the model has drawn as negatives."""

    rows: Tensor
    """`[utterances, frames, negatives]`."""
    length: int
    within_utterances: bool


def wav2vec_logits(
    x: Tensor, y: Tensor, pool: Tensor, codebook: Tensor, draw: Draw, temperature: float
) -> Tensor:
    """`[1 + negatives, utterances, frames]`. `codebook` has further negatives for each frame."""
    index, utterances = draw.rows, len(x)
    if draw.within_utterances:
        cosines = all_cosines(x, pool.unflatten(0, (utterances, draw.length)))
        sampled = cosines.gather(2, index % draw.length)
    else:
        sampled = all_cosines(x, pool).gather(2, index)
    sampled = sampled.masked_fill(equal_rows(y, pool, index), -torch.inf).permute(2, 0, 1)
    given = paired_cosines(x, codebook).masked_fill((codebook == y).all(-1), -torch.inf)
    return (torch.cat([paired_cosines(x, y)[None], sampled, given]) / temperature).to(x.dtype)


class _TooFewFrames(Exception):
    """A batch has no masked frame, or none from which to draw a negative."""


class StandIns:
    """For one pass. The pool travels through the model in the negatives' place."""

    def __init__(self, head: Wav2VecHead, model: Any) -> None:
        self._head, self._model = head, model
        self._sample, self._own_logits = model.sample_negatives, model.compute_preds

    @not_compiled
    def sample_negatives(self, y: Tensor, num: Any, padding_count: Any = None) -> Any:
        utterances, length, dim = y.shape
        if length - (padding_count or 0) < 2:
            raise _TooFewFrames
        # The model's own draw, from rows that hold nothing but their numbers.
        numbers = torch.arange(utterances * length, device="cpu").view(utterances, length, 1)
        drawn, raw = self._sample(numbers, num, padding_count=padding_count)
        if not (frames := drawn.shape[2]):
            raise _TooFewFrames
        index = to_device(drawn[..., 0].permute(1, 2, 0), y.device)
        within = not (self._model.cross_sample_negatives or padding_count)
        self._draw, self._planes = Draw(index, length, within), -(-length // frames)
        # In the negatives' shape, since the model may join the codebook's to it.
        spare = utterances * (self._planes * frames - length)
        pool = F.pad(y.flatten(0, 1), (0, 0, 0, spare))
        return pool.view(self._planes, utterances, frames, dim), raw

    @not_compiled
    def compute_preds(self, x: Tensor, y: Tensor, negatives: Tensor) -> Tensor:
        head, draw, temperature = self._head, self._draw, self._model.logit_temp
        planes, codebook = negatives[: self._planes], negatives[self._planes :]
        pool = planes.flatten(0, 2)[: len(x) * draw.length]

        def own_logits(frames: slice) -> Tensor:
            sampled = pool[draw.rows[:, frames]].permute(2, 0, 1, 3)
            every = torch.cat([sampled, codebook[:, :, frames]])
            return self._own_logits(x[:, frames], y[:, frames], every)

        logits = wav2vec_logits(x, y, pool, codebook, draw, temperature)
        if not head.checked:
            with torch.no_grad():
                pair = logits[..., :CHECKED_FRAMES], own_logits(slice(CHECKED_FRAMES))
            ours, own = (one.flatten(1).T for one in pair)
            head.compare(ours, own, temperature)
            head.end()
        return logits if head.fused else own_logits(slice(None))


@cache
def _warn_of_empty_batch() -> None:
    logger.warning("a batch has too few masked frames to draw negatives; such batches add nothing")


def _stop_if_empty(_: Any, inputs: tuple[Tensor, ...]) -> None:
    if not inputs[0].numel():
        raise _TooFewFrames


def _obstacle(model: Any) -> str | None:
    if not isinstance(model, Wav2Vec2Model):
        return f"{type(model).__name__} is no Wav2Vec2Model, and has no head like HuBERT's"
    if not (model.n_negatives or model.cross_sample_negatives):
        return "it has neither num_negatives nor cross_sample_negatives"
    if type(model.project_q) is not torch.nn.Linear:
        return "its project_q is not a linear map"
    for name in ("forward", "sample_negatives", "compute_preds"):
        if getattr(getattr(model, name), "__func__", None) is not getattr(Wav2Vec2Model, name):
            return f"{type(model).__name__} has its own {name}"
    if model.target_glu is not None and not is_plain_glu(model.target_glu):
        return "its target_glu is not a linear map and a GLU"
    return None


class Wav2VecHead(Check):
    def __init__(self, model: Any) -> None:
        super().__init__()
        if reason := _obstacle(model):
            self.give_way(reason)

    def output(self, model: Any, run: Callable[[], Any]) -> Any:
        """`run()` is the model's forward pass, compiled if the model is."""
        stand_ins, encoded = StandIns(self, model), []
        with ExitStack() as stack:
            draw, score = stand_ins.sample_negatives, stand_ins.compute_preds
            stack.enter_context(replaced(model, sample_negatives=draw, compute_preds=score))
            hook = model.encoder.register_forward_hook(lambda *call: encoded.append(call[2][0]))
            stack.enter_context(hook)
            if model.quantizer is not None:
                stack.enter_context(model.quantizer.register_forward_pre_hook(_stop_if_empty))
            try:
                return run()
            except _TooFewFrames:
                _warn_of_empty_batch()
                # No logits, but tied to the encoder, whose backward pass other ranks may await.
                return {"x": encoded[0][:, :0, :2].permute(2, 0, 1)}

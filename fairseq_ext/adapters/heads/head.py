"""A batch after the model's forward pass, as a loss over the vocabulary needs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...functional import LOG_PROBS, LogProbs, Projection, to_device, unpack


@dataclass
class Views:
    """Scores, `[..., V]` each, that a loss takes together. They are deferred if the head is fused.

    They are unpacked when the objective first asks, and then all alike.
    """

    scores: Sequence[Tensor]
    normalized: bool
    unpacked: Projection | None = None

    def projection(self) -> Projection:
        if self.unpacked is None:
            self.unpacked = unpack(self.scores, self.normalized)
        return self.unpacked


@dataclass(frozen=True)
class _View:
    """One of `Views`, as the arguments of a `functional.linear_*` loss.

    Attributes:
        output: what the model returned. If the head is fused, the logits in it are deferred.
        reading: what `read` made of the first view's output, if it was given.
    """

    _views: Views = field(repr=False)
    _index: int = 0
    _: KW_ONLY
    output: Any = None
    reading: Any = None

    @property
    def features(self) -> Tensor:
        """`[..., D]`, the projection's input; or the model's scores, if the head is not fused."""
        return self._views.projection().views[self._index]

    @property
    def weight(self) -> Tensor | LogProbs | None:
        """`[V, D]`; or which kind of scores `features` are: `LOG_PROBS`, or None for logits."""
        weight = self._views.projection().weight
        return LOG_PROBS if weight is None and self._views.normalized else weight

    @property
    def bias(self) -> Tensor | None:
        return self._views.projection().bias

    @property
    def vocab_size(self) -> int:
        return self._views.projection().width


@dataclass(frozen=True, kw_only=True)
class Head(_View):
    """The scores of some positions.

    Attributes:
        target: `[...]`, with the padding index wherever a position is not to be scored.
        host_target: `target` on the CPU, which spares a `linear_*` loss its wait for a GPU.
        ntokens: how many positions are scored.
    """

    target: Any = None
    host_target: Any = None
    ntokens: int
    _select: Callable[[Tensor], Tensor] | None = None
    _layer_states: Sequence[Tensor] = ()

    def per_position(self, values: Tensor) -> Tensor:
        """Lines values up with `target`: `[B]` per sentence, or `[B, T, ...]` per position."""
        return values if self._select is None else self._select(values)


@dataclass(frozen=True, kw_only=True)
class CtcHead(_View):
    """The scores of `[B, T]` frames. `lengths`, on the CPU, are each utterance's."""

    lengths: Tensor
    _layers: Sequence[int] = ()

    @property
    def layers(self) -> list[Tensor]:
        """What stands for `features` at each intermediate layer that was asked for."""
        return [self._views.projection().views[index] for index in self._layers]

    def frames(self) -> Head:
        """With each unpadded frame as a position, which has no target."""
        features, whole = self.features, self._views.projection()
        live = torch.arange(features.shape[1], device="cpu") < self.lengths[:, None]
        clip, frame = to_device(live.nonzero(), features.device).unbind(1)
        own = Projection((features[clip, frame],), whole.weight, whole.bias)
        select = partial(at_places, features.shape[:2], clip, frame)
        views = Views([], self._views.normalized, own)
        return Head(views, output=self.output, ntokens=len(clip), _select=select)

    def scores(self) -> Iterator[Tensor]:
        """Each utterance's `[frames, V]` logits or log-probabilities, with no gradient."""
        for features, length in zip(self.features.detach(), self.lengths.tolist(), strict=True):
            if isinstance(self.weight, Tensor):
                bias = None if self.bias is None else self.bias.detach()
                yield F.linear(features[:length], self.weight.detach(), bias)
            else:
                yield features[:length]

    def greedy(self, blank: int) -> list[list[int]]:
        """Each utterance's likeliest class per frame, without the repeats and then the blanks."""
        best = torch.cat([scores.argmax(-1) for scores in self.scores()]).cpu()
        paths = (path.unique_consecutive().tolist() for path in best.split(self.lengths.tolist()))
        return [[unit for unit in path if unit != blank] for path in paths]


def _check(grid: Sequence[int], values: Tensor) -> None:
    if values.shape[:2] not in (grid[:1], grid[:2]):
        raise ValueError(
            f"give a value for each sentence, {tuple(grid[:1])}, or a shape that starts with the "
            f"batch's positions, {tuple(grid[:2])}; got {tuple(values.shape)}"
        )


def at_places(grid: Sequence[int], sentence: Tensor, place: Tensor, values: Tensor) -> Tensor:
    """For a head that has only some positions of a batch of shape `grid`."""
    _check(grid, values)
    values = to_device(values, sentence.device)
    return values[sentence] if values.dim() == 1 else values[sentence, place]


def after_prefix(grid: Sequence[int], prefix: int, shape: Sequence[int], values: Tensor) -> Tensor:
    """For a head that has the others. A model may have flattened its targets to `shape`."""
    _check(grid, values)
    if values.dim() > 1:
        return values[:, prefix:].reshape(*shape, *values.shape[2:])
    if len(shape) == 1:
        return values.repeat_interleave(shape[0] // len(values))
    return values.view(-1, *[1] * (len(shape) - 1)).expand(*shape)

"""The operations that deferred logits have put off, and the memory that they will fill."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from .._engine import is_last_backward, without_autocast
from .normalizer import Held
from .recipe import Recipe
from .weights import has_changed

_tapes: WeakValueDictionary[int, Tape] = WeakValueDictionary()


@dataclass
class Slot:
    """Stands for a storage of `size` logits."""

    size: int
    dtype: torch.dtype
    value: Tensor | None = None


class Place(NamedTuple):
    """Where a tensor lies in its slot. Unlike the tensor, it keeps no graph alive."""

    slot: Slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Any

    def view_of(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.shape, self.strides, self.offset)

    def read(self) -> Tensor:
        assert self.slot.value is not None
        return self.view_of(self.slot.value)

    def fill(self, value: Tensor) -> None:
        if value.stride() != self.strides or value.storage_offset():
            value = value.new_empty_strided(self.shape, self.strides).copy_(value)
        self.slot.value = value


class Memory:
    """What a tensor and its views share. It lives as long as one of them does.

    The tape must not hold the recipe, whose operands' graphs may hold the tape.
    """

    def __init__(self, slot: Slot, tape: Tape, recipe: Recipe | None) -> None:
        self.slot, self._tape, self.recipe = slot, tape, recipe
        tape.memories.add(self)

    @property
    def tape(self) -> Tape:
        return self._tape if self._tape._joined is None else self._tape.whole

    def leave_tape(self) -> None:
        """Take its own values, so that it no longer holds the features and the weight."""
        assert self.recipe is not None
        with below_autograd(self.tape.weights[0].device):
            self.slot = Slot(self.slot.size, self.slot.dtype, self.recipe.values(self.slot.dtype))
        self.tape.memories.discard(self)
        self._tape, self.recipe = Tape([], 0), None


@contextmanager
def below_autograd(device: torch.device) -> Iterator[None]:
    """Values are made as they would have been, whatever the state of whoever needs them."""
    with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
        yield


class Tape:
    """Of one projection and all that is made from it. Replayed in order, writes reach the views
    that they would have reached, and nothing that was computed before them.
    """

    def __init__(self, weights: list[Tensor], size: int) -> None:
        self.steps: deque[Callable[[], None]] = deque()
        self.weights, self.size = weights, size
        self.memories: WeakSet[Memory] = WeakSet()
        self.held: WeakKeyDictionary[Held, frozenset[object]] = WeakKeyDictionary()
        """What the graph's nodes keep for a backward pass that has not run, and their roots."""
        self.on_build: list[Callable[[str, FrameType, bool], None]] = []
        """Each is told the cause, where it ran, and whether a use had been answered before."""
        self.answered = False
        self.operation = ""
        """The caller's name for what is running."""
        self.recording = False
        """Whether that may be put off."""
        self.handed_over = False
        """Whether a loss has taken the features and the weight, out of our sight."""
        self.thread = get_ident()
        self._joined: Tape | None = None
        if weights:
            _tapes[id(self)] = self

    @property
    def whole(self) -> Tape:
        return self if self._joined is None else self._joined.whole

    def join(self, other: Tape) -> None:
        if other is not self:
            self.steps += other.steps
            self.weights += other.weights
            self.size += other.size
            self.memories |= other.memories
            self.held |= other.held
            self.on_build += other.on_build
            self.handed_over |= other.handed_over
            self.answered |= other.answered
            other.steps, other.weights, other._joined = deque(), [], self

    def build(self, cause: str) -> None:
        if not self.steps:
            return
        while self.on_build:
            self.on_build.pop()(self.operation or cause, sys._getframe(), self.answered)
        with below_autograd(self.weights[0].device):
            while self.steps:
                # A step that runs out of memory stays, so that the values are never half made.
                self.steps[0]()
                self.steps.popleft()
        self.weights = []
        for memory in self.memories:
            memory.recipe = None
        for held in self.held:
            held.tiles = None

    def release_after(self, ctx: Any, roots: frozenset[object]) -> None:
        """Once the backward pass has run, the graph holds nothing, even where it did not pass.

        A graph with other roots, as a second model's is, may yet have a pass of its own.
        """

        def release() -> None:
            for held in [held for held, own in self.held.items() if own & roots]:
                del self.held[held]
                vars(held).clear()

        if self.held and is_last_backward(ctx):
            torch.autograd.Variable._execution_engine.queue_callback(release)


def unbuilt_tapes() -> list[Tape]:
    # One atomic read, since other threads add theirs.
    return [tape for ref in _tapes.valuerefs() if (tape := ref()) and tape.steps]


def settle(whole: bool = False) -> None:
    """Rows that someone has kept of an earlier batch get their values, if those take less room.

    Args:
        whole: also if they are all of a projection's rows.
    """
    # Another thread may be in the middle of its batch.
    for tape in (tape for tape in unbuilt_tapes() if tape.thread == get_ident()):
        # A use that awaits its backward pass must hear of a hook on its logits.
        is_busy = any(map(vars, tape.held)) if whole else tape.held
        if not is_busy and not any(map(has_changed, tape.weights)):
            most = tape.weights[0].numel()
            most = most if whole else min(most, tape.size - 1)
            for memory in [x for x in tape.memories if x.slot.size <= most]:
                memory.leave_tape()

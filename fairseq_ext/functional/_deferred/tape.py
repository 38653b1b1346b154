"""The operations that deferred logits have put off, and the memory that they will fill."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import without_autocast
from .recipe import Recipe

_NOT_THE_CALLER = tuple(
    f"{Path(x)}{os.sep}" for x in (torch.__path__[0], Path(__file__).parents[2])
)


@dataclass
class Slot:
    """Stands for a storage of `size` logits, which a tensor and its views share."""

    size: int
    recipe: Recipe | None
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


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Tape:
    """Of one projection and all that is made from it. Replayed in order, writes reach the views
    that they would have reached, and nothing that was computed before them.
    """

    def __init__(self, weight: Tensor) -> None:
        self.steps: deque[Callable[[], None]] = deque()
        self.weights = [weight]
        self.on_build: list[Callable[[str, bool], None]] = []
        """Each is told the cause, and whether a use had been answered without the logits."""
        self.answered = False
        self.operation = ""
        """The caller's name for what is running."""
        self.recording = False
        """Whether that may be put off."""
        self.watched = False
        """Whether a hook or `autograd.grad` wants the logits' own gradient."""
        self.handed_over = False
        """Whether a loss has taken the features and the weight, out of our sight."""
        self.written = False
        """Whether the logits may have changed since a use saw them."""
        self._joined: Tape | None = None

    @property
    def whole(self) -> Tape:
        return self if self._joined is None else self._joined.whole

    def join(self, other: Tape) -> None:
        if other is not self:
            self.steps += other.steps
            self.weights += other.weights
            self.on_build += other.on_build
            self.handed_over |= other.handed_over
            self.written |= other.written
            self.answered |= other.answered
            other.steps, other.weights, other._joined = deque(), [], self

    def build(self, cause: str) -> None:
        if not self.steps:
            return
        cause = f"{cause} at {_caller()} built its logits"
        while self.on_build:
            self.on_build.pop()(cause, self.answered)
        device = self.weights[0].device
        with torch.inference_mode(False), torch.no_grad(), without_autocast(device):
            while self.steps:
                # A step that runs out of memory stays, so that the values are never half made.
                self.steps[0]()
                self.steps.popleft()
        self.weights = []

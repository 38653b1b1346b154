"""Which positions are scored, and the distribution that each should learn."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._host import to_device


@dataclass(frozen=True)
class Targets:
    """The distribution to learn: `on` at `classes`, and `off` at each other class.

    This rank's logits are those of `width` classes from `start`, which are all of them unless
    `sharded`. With `some_ignored`, a row whose class is negative has no cross-entropy.
    """

    classes: Tensor
    width: int
    on: float = 1.0
    off: float = 0.0
    z_loss: float = 0.0
    start: int = 0
    sharded: bool = False
    some_ignored: bool = False

    @cached_property
    def live(self) -> Tensor | None:
        """Which rows have a cross-entropy; None if all do."""
        return self.classes >= 0 if self.some_ignored else None

    @cached_property
    def owned(self) -> Tensor | None:
        """Which rows' targets are among this rank's logits; None if all are."""
        if not self.sharded:
            return self.live
        return (self.classes >= self.start) & (self.classes < self.start + self.width)

    @cached_property
    def columns(self) -> Tensor:
        """Each target's column, or any valid one where this rank does not own it."""
        if self.owned is None:
            return self.classes
        return (self.classes - self.start).clamp_(0, self.width - 1)


def find_positions(
    target: Tensor, vocab_size: int, ignore_index: int, visit_ignored: bool, device: torch.device
) -> tuple[Tensor, Tensor, int]:
    """The positions to visit, their classes (-1 where ignored), and how many are not ignored.

    The host needs that number to size the products. One copy each way is all that it takes, where
    doing the rest on the device would launch a dozen kernels into a queue that has just emptied.
    """
    classes = target.cpu().numpy().astype(np.int64).ravel()
    live = classes != ignore_index
    stray = classes[live & ((classes < 0) | (classes >= vocab_size))]
    if len(stray):
        raise ValueError(
            f"target {stray[0]} is out of range for a vocabulary of {vocab_size}; "
            f"targets must be in [0, {vocab_size}) or equal ignore_index ({ignore_index})"
        )
    index = np.flatnonzero(live | visit_ignored)
    both = torch.from_numpy(np.stack([index, np.where(live, classes, -1)[index]]))
    positions, visited_classes = to_device(both, device)
    return positions, visited_classes, int(live.sum())

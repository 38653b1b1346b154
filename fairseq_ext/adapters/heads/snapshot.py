"""Undoing what a forward pass did to a model and to the random streams."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from fairseq import utils
from fairseq.data.iterators import BackgroundConsumer
from torch import Tensor, nn

# Running statistics are far smaller. Larger buffers are not worth a copy on every batch.
_SMALL_BUFFER = 2**16


def _loading_in_this_process() -> bool:
    """With --num-workers 0 a thread makes the batches, and seeds numpy's global stream for each.

    Restoring that stream would change the data, and the model cannot rely on it anyway.
    """
    return any(
        isinstance(thread, BackgroundConsumer) and not getattr(thread._source, "num_workers", 0)
        for thread in threading.enumerate()
    )


class Snapshot:
    """Random states, and the modules' attributes and buffers. It holds no parameter's values.

    A `thorough` one also covers large buffers, and which parameter each name stands for.
    """

    def __init__(self, modules: Iterable[nn.Module], thorough: bool) -> None:
        self._random = [(utils.set_rng_state, utils.get_rng_state())]
        if not _loading_in_this_process():
            self._random += [(np.random.set_state, np.random.get_state())]
            self._random += [(random.setstate, random.getstate())]
        self._tables: list[tuple[dict, dict]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        for module in modules:
            attributes = vars(module)
            self._tables.append((attributes, attributes.copy()))
            for name in ("_buffers", "_parameters")[: 1 + thorough]:
                if table := attributes.get(name):
                    self._tables.append((table, dict(table.items())))
            for buffer in attributes["_buffers"].values():
                if buffer is not None and (thorough or buffer.numel() <= _SMALL_BUFFER):
                    # Through `.data`, so that a graph which saved the buffer stays valid.
                    self._copies.append((buffer.data, buffer.data.clone()))

    def restore(self) -> None:
        for set_state, state in self._random:
            set_state(state)
        for table, saved in self._tables:
            if isinstance(table, dict):  # a scripted module's is not, and cannot lose entries
                table.clear()
                table.update(saved)
        for tensor, copy in self._copies:
            if not tensor.equal(copy):
                tensor.copy_(copy)

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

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
    """Random states, the modules' attributes and buffers, and whatever it is told to `keep`.

    A `thorough` one also covers large buffers, and parameters whose `.data` is replaced.
    """

    def __init__(self, modules: Iterable[nn.Module], thorough: bool) -> None:
        self._random = [(utils.set_rng_state, utils.get_rng_state())]
        if not _loading_in_this_process():
            self._random += [(np.random.set_state, np.random.get_state())]
            self._random += [(random.setstate, random.getstate())]
        self._tables: list[tuple[dict, dict]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._storages: list[tuple[Tensor, Tensor]] = []
        for module in modules:
            if thorough:
                self._storages += [(p, p.data) for p in module.parameters(recurse=False)]
            attributes = vars(module)
            self._tables.append((attributes, attributes.copy()))
            if buffers := attributes.get("_buffers"):
                self._tables.append((buffers, dict(buffers.items())))
                for buffer in buffers.values():
                    if buffer is not None and (thorough or buffer.numel() <= _SMALL_BUFFER):
                        self.keep(buffer)

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns the copy from which `tensor` will be restored."""
        # Through `.data`, so that a graph which saved the tensor stays valid.
        self._copies.append((tensor.data, tensor.data.clone()))
        return self._copies[-1][1]

    def restore(self) -> None:
        for set_state, state in self._random:
            set_state(state)
        for table, saved in self._tables:
            if isinstance(table, dict):  # a scripted module's is not, and cannot lose entries
                table.clear()
                table.update(saved)
        for tensor, copy in reversed(self._copies):
            if not tensor.equal(copy):
                tensor.copy_(copy)
        for parameter, storage in self._storages:
            parameter.data = storage

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

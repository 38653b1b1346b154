"""The global random streams that masks, crops and SpecAugment draw from, across a resume.

fairseq seeds them once, and stores none. They are followed and never seeded again, so that a run
draws what stock's does. Each rank has its own, and so does each of its loader's workers.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fairseq.data import BaseWrapperDataset
from fairseq.data.iterators import EpochBatchIterator
from torch.utils.data import get_worker_info

_KEY = "fairseq_ext_streams"
_NUMPY = struct.Struct("<624Iiid")


def _capture() -> bytes:
    _, key, *rest = np.random.get_state()
    return _NUMPY.pack(*key, *rest) + torch.get_rng_state().numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _restore(state: bytes) -> None:
    *key, position, has_gauss, gauss = _NUMPY.unpack_from(state)
    np.random.set_state(("MT19937", np.array(key, np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(_as_tensor(state[_NUMPY.size :]))


@contextmanager
def streams_kept() -> Iterator[None]:
    before = _capture()
    try:
        yield
    finally:
        _restore(before)


class _Reporting:
    """A collater whose batches say where they left their worker's streams."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, items: Any) -> Any:
        batch, worker = self._collate(items), get_worker_info()
        if worker is not None and batch and isinstance(batch, dict):
            batch[_KEY] = worker.id, _capture()
        return batch


class _Resumed(BaseWrapperDataset):
    """Gives each worker its streams back. The first `idle` ones leave their first batch empty."""

    def __init__(self, dataset: Any, states: Mapping[int, bytes], idle: int) -> None:
        super().__init__(dataset)
        self._states, self._idle, self._begun = dict(states), idle, False

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if not self._begun and (worker := get_worker_info()):
            self._begun = True
            if worker.id in self._states:
                _restore(self._states[worker.id])
            if worker.id < self._idle:
                return []
        return [self.dataset[index] for index in indices]


def _resume_workers(batches: Any, states: Mapping[int, bytes]) -> None:
    def start(*args: Any, offset: int = 0, **options: Any) -> Any:
        del batches._get_iterator_for_epoch
        # Workers take turns from the first, so each gets its own batches only after whole rounds.
        dataset, idle = batches.dataset, offset % batches.num_workers
        batches.dataset = _Resumed(dataset, states, idle)
        try:
            iterator = batches._get_iterator_for_epoch(*args, offset=offset - idle, **options)
        finally:
            batches.dataset = dataset
        return iterator and iterator.skip(idle)

    batches._get_iterator_for_epoch = start


def _is_audio(batch: Any) -> bool:
    inputs = batch.get("net_input", {}) if isinstance(batch, Mapping) else {}
    return any(torch.is_tensor(x) and x.is_floating_point() for x in inputs.values())


def _validation_was_due(trainer: Any, batches: Any) -> bool:
    """Otherwise there was none, or one that only the end of the run brought about."""
    cfg = trainer.cfg
    intervals = [cfg.dataset.validate_interval_updates]
    if not batches.end_of_epoch():
        intervals.append(cfg.checkpoint.save_interval_updates)
    elif batches.epoch % cfg.dataset.validate_interval == 0:
        return True
    return any(x > 0 and trainer.get_num_updates() % x == 0 for x in intervals)


class Streams:
    """Idle for a job that draws nothing from them, as translation does not."""

    def __init__(self) -> None:
        self._followed: bool | None = None
        self._after_update = self._before_epoch = b""
        self._workers: dict[int, bytes] = {}
        self._stored: bytes | None = None
        self._in_mid_epoch = False

    def follow(self, trainer: Any, make_batches: Callable[[], Any]) -> Any:
        """Around the making of each epoch's iterator, which makes a first batch too."""
        if not self._in_mid_epoch:
            self.begin()
        before, batches, first = _capture(), make_batches(), self._followed is None
        if first:
            draws = _capture() != before or _is_audio(trainer._dummy_batch)
            self._followed = draws and isinstance(batches, EpochBatchIterator)
        if not self._followed:
            return batches
        if not batches.num_workers:
            # The buffer's thread would race the model for the streams, in validation too.
            batches.buffer_size = trainer.cfg.dataset.data_buffer_size = 0
        elif not isinstance(batches.collate_fn, _Reporting):
            batches.collate_fn = _Reporting(batches.collate_fn)
        kept = batches.dataset in getattr(trainer.task, "dataset_to_epoch_iter", ())
        if not (self._in_mid_epoch or (kept and getattr(batches, "reuse_dataloader", False))):
            self._workers.clear()  # this epoch has new ones
        if first and self._workers and batches.num_workers:
            _resume_workers(batches, self._workers)
        if self._in_mid_epoch and self._stored:
            _restore(self._stored)  # the workers may start before the epoch does
        self._before_epoch = _capture()
        return batches

    def begin(self) -> None:
        if self._stored is not None:
            _restore(self._stored)
        self._stored, self._in_mid_epoch = None, False

    @contextmanager
    def updating(self, samples: Sequence[Any]) -> Iterator[None]:
        for sample in samples:
            if isinstance(sample, dict) and _KEY in sample:
                self._workers.update([sample.pop(_KEY)])
        yield
        self._after_update = _capture() if self._followed else b""

    def gather(self, trainer: Any, batches: Any) -> list[Any]:
        """Every rank's, for a checkpoint. All ranks must call it."""
        if not self._after_update:
            return []
        own = _capture() if _validation_was_due(trainer, batches) else self._after_update
        if batches.num_workers and not batches.end_of_epoch():
            # The next update seeds torch anew. Until then its stream only seeds the workers, and
            # one that has given no batch yet must get the seed that it had.
            own = own[: _NUMPY.size] + self._before_epoch[_NUMPY.size :]
        ranks: list[Any] = [(own, self._workers)] * trainer.data_parallel_world_size
        if len(ranks) > 1:
            dist.all_gather_object(ranks, ranks[0], trainer.data_parallel_process_group)
        return [
            (_as_tensor(main), {number: _as_tensor(state) for number, state in workers.items()})
            for main, workers in ranks
        ]

    def resume(self, trainer: Any, ranks: Sequence[Any], in_mid_epoch: bool) -> None:
        """Another number of ranks gets other batches, and so starts its streams afresh."""
        if len(ranks) == trainer.data_parallel_world_size:
            main, workers = ranks[trainer.data_parallel_rank]
            self._stored, self._in_mid_epoch = bytes(main.tolist()), in_mid_epoch
            self._workers = {number: bytes(state.tolist()) for number, state in workers.items()}

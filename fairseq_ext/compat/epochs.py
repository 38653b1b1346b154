"""Repairs for data that changes from epoch to epoch, as masks and crops do."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from .changes import mends
from .datasets import all_within, crops_at_random, depends_on_epoch, forget_items, seeds_numpy
from .imports import source_has


def _before_each_epoch(module: ModuleType, adjust: Callable[[Any, Any, int], None]) -> bool:
    """`adjust` gets the trainer, its `EpochBatchIterator` and the epoch."""
    from fairseq.data.iterators import EpochBatchIterator

    make_batches = module.Trainer.get_train_iterator

    @wraps(make_batches)
    def get_train_iterator(self: Any, epoch: int, *args: Any, **options: Any) -> Any:
        batches = make_batches(self, epoch, *args, **options)
        if isinstance(batches, EpochBatchIterator):
            adjust(self, batches, epoch)
        return batches

    module.Trainer.get_train_iterator = get_train_iterator
    return True


def _keeps_workers(trainer: Any, batches: Any) -> bool:
    """Whether fairseq would. It makes a new iterator in each epoch for shards or resampled data."""
    if "_keeps_workers" not in vars(batches):
        cached = getattr(trainer.task, "dataset_to_epoch_iter", {}).values()
        kept = getattr(batches, "dataloader", None) is not None or any(x is batches for x in cached)
        reused = getattr(batches, "reuse_dataloader", False)
        batches._keeps_workers = bool(kept and reused and batches.num_workers)
    return batches._keeps_workers


def _renew_workers(trainer: Any, batches: Any) -> None:
    batches.reuse_dataloader, batches.dataloader = False, None
    # New workers are seeded from torch, which a resumed run has drawn from otherwise.
    trainer._set_seed()


def _renew_loader(trainer: Any, batches: Any, epoch: int) -> None:
    if epoch == 1:
        return
    stale = _keeps_workers(trainer, batches) and depends_on_epoch(batches.dataset)
    if stale and mends("stale-loader"):
        forget_items(batches.dataset)
        _renew_workers(trainer, batches)
    if batches.dataloader is not None and 0 < trainer.cfg.dataset.curriculum < epoch:
        sampler = batches.batch_sampler
        if not (sampler.shuffle or batches.disable_shuffling) and mends("stale-loader"):
            sampler.shuffle = True


def renew_stale_loader(module: ModuleType) -> bool:
    """The first epoch's loader is kept, with its `shuffle` and its workers' copy of the data set.

    So masks stay those of that epoch, and --curriculum never ends.
    """
    from fairseq.data.iterators import EpochBatchIterator

    if not source_has(EpochBatchIterator.__init__, "reuse_dataloader"):
        return False
    return _before_each_epoch(module, _renew_loader)


def _move_crops(trainer: Any, batches: Any, epoch: int) -> None:
    # One that is told the epoch has at least the previous one. The others start at 0.
    crops = all_within(batches.dataset) if epoch > 1 else ()
    behind = [x for x in crops if crops_at_random(x) and x.epoch < epoch - 1]
    if behind and mends("stale-crops"):
        for crop in behind:
            crop.epoch = epoch - 1
        forget_items(batches.dataset)
        if _keeps_workers(trainer, batches):
            _renew_workers(trainer, batches)


def renew_crops(module: ModuleType) -> bool:
    """Blocks of tokens do not pass the epoch on to the lines that are cropped for them."""
    return _before_each_epoch(module, _move_crops)


def _validates_in_mid_epoch(cfg: Any) -> bool:
    intervals = cfg.dataset.validate_interval_updates, cfg.checkpoint.save_interval_updates
    limits = cfg.optimization.max_update, cfg.optimization.stop_time_hours
    return not cfg.dataset.disable_validation and any(x > 0 for x in (*intervals, *limits))


def _end_race(trainer: Any, batches: Any, _epoch: int) -> None:
    from fairseq.data import DenoisingDataset

    if batches.num_workers or not batches.buffer_size:
        return
    parts = all_within(batches.dataset)
    with_dropout = any(isinstance(part, DenoisingDataset) for part in parts)
    with_validation = _validates_in_mid_epoch(trainer.cfg) and any(map(seeds_numpy, parts))
    if (with_dropout or with_validation) and mends("racing-masks"):
        batches.buffer_size = 0


def draw_in_one_thread(module: ModuleType) -> bool:
    """With no worker, a thread prefetches.

    It seeds NumPy's one stream while validation does, and draws BART's noise from that of dropout.
    """
    return _before_each_epoch(module, _end_race)

"""Repairs for data that changes from epoch to epoch, as masks and crops do."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from types import ModuleType
from typing import Any

from .imports import source_has

# The `set_epoch` methods that do nothing but call that of the data sets inside.
_PASSING_ON: dict[str, Callable[[Any], Iterable[Any]]] = {
    "EpochListening.set_epoch": lambda _: (),
    "ListDataset.set_epoch": lambda _: (),
    "BaseWrapperDataset.set_epoch": lambda outer: (outer.dataset,),
    "NestedDictionaryDataset.set_epoch": lambda outer: outer.defn.values(),
    "ConcatDataset.set_epoch": lambda outer: outer.datasets,
    "ConcatSentencesDataset.set_epoch": lambda outer: outer.datasets,
}


def _depends_on_epoch(dataset: Any) -> bool:
    if not hasattr(dataset, "set_epoch"):
        return False
    inside = _PASSING_ON.get(getattr(dataset.set_epoch, "__qualname__", ""))
    return inside is None or any(map(_depends_on_epoch, inside(dataset)))


def renew_stale_loader(module: ModuleType) -> bool:
    """The first epoch's loader is kept, with its `shuffle` and its workers' copy of the data set.

    So masks and crops stay those of that epoch, and --curriculum never ends. Starting workers takes
    seconds, so a loader that is right for every epoch is still kept.
    """
    from fairseq.data.iterators import EpochBatchIterator

    if not source_has(EpochBatchIterator.__init__, "reuse_dataloader"):
        return False
    make_batches = module.Trainer.get_train_iterator

    @wraps(make_batches)
    def get_train_iterator(self: Any, *args: Any, **options: Any) -> Any:
        batches = make_batches(self, *args, **options)
        if hasattr(batches, "reuse_dataloader") and (
            self.cfg.dataset.curriculum or _depends_on_epoch(batches.dataset)
        ):
            batches.reuse_dataloader = False
            if batches.num_workers and self.get_num_updates():
                # New workers are seeded from torch, which a resumed run has drawn from otherwise.
                self._set_seed()
        return batches

    module.Trainer.get_train_iterator = get_train_iterator
    return True


def draw_in_one_thread(module: ModuleType) -> bool:
    """With no worker, a thread prefetches, and seeds NumPy's one stream while validation's does."""
    make_batches = module.Trainer.get_train_iterator

    @wraps(make_batches)
    def get_train_iterator(self: Any, *args: Any, **options: Any) -> Any:
        batches = make_batches(self, *args, **options)
        prefetches = getattr(batches, "buffer_size", 0) and not self.cfg.dataset.num_workers
        if prefetches and _depends_on_epoch(getattr(batches, "dataset", None)):
            batches.buffer_size = 0
        return batches

    module.Trainer.get_train_iterator = get_train_iterator
    return True

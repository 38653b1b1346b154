"""Repairs to how fairseq reads and prefetches its data."""

from __future__ import annotations

import atexit
import queue
import threading
import time
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from .changes import mends
from .imports import source_has

_SECONDS_FOR_A_LAST_BATCH = 10


def end_prefetching_at_exit(module: ModuleType) -> bool:
    """Python ends a daemon thread where it stands, and inside torch that aborts the process."""

    def end() -> None:
        deadline = time.monotonic() + _SECONDS_FOR_A_LAST_BATCH
        threads: list[Any] = threading.enumerate()
        for thread in (x for x in threads if isinstance(x, module.BackgroundConsumer)):
            thread._max_len = 0
            while thread.is_alive() and time.monotonic() < deadline:
                with suppress(queue.Empty):
                    thread._queue.get_nowait()
                thread.join(0.01)

    start = module.BufferedIterator._create_consumer

    @wraps(start)
    def create_consumer(self: Any) -> None:
        start(self)
        # The latest handler runs first, and this must come before the loader's workers are ended.
        atexit.unregister(end)
        atexit.register(end)

    module.BufferedIterator._create_consumer = create_consumer
    return True


def read_before_prefetch(module: ModuleType) -> bool:
    """The trainer asks a `cached` data set for its first batch before it has filled the cache."""
    from_cache = module.IndexedCachedDataset.__getitem__

    def get_item(self: Any, index: int) -> Any:
        if index in self.cache_index:
            return from_cache(self, index)
        return module.IndexedDataset.__getitem__(self, index)

    module.IndexedCachedDataset.__getitem__ = get_item
    return True


def mask_whole_words(module: ModuleType) -> bool:
    """The task looks for the BPE's settings in `self.args`, which it no longer has."""
    task = module.MaskedLMTask
    if not source_has(task, "get_whole_word_mask(self.args"):
        return False
    load_dataset = task.load_dataset

    @wraps(load_dataset)
    def load_with_bpe(self: Any, *args: Any, **options: Any) -> Any:
        if not hasattr(self, "args") and self.cfg.mask_whole_words:
            self.args = self.cfg._get_root().get("bpe") if hasattr(self.cfg, "_get_root") else None
            if self.args is None:
                raise ValueError(
                    "--mask-whole-words needs --bpe, with its files, to find where words begin"
                )
        return load_dataset(self, *args, **options)

    task.load_dataset = load_with_bpe
    return True


def offer_every_bpe(module: ModuleType) -> bool:
    """Hydra knows only those that have a dataclass, which `bytes` and `characters` lack."""
    from fairseq.dataclass import FairseqDataclass
    from fairseq.registry import REGISTRIES
    from hydra.core.config_store import ConfigStore

    missing = module.BPE_REGISTRY.keys() - REGISTRIES["bpe"]["dataclass_registry"].keys()
    for name in missing:
        ConfigStore.instance().store(name, FairseqDataclass(_name=name), "bpe", provider="fairseq")
    return bool(missing)


def take_each_shard_once(module: ModuleType) -> bool:
    """--upsample-primary defaults to -1, which is then used as a number of repeats."""
    import inspect

    load = module.load_langpair_dataset

    @wraps(load)
    def load_once_by_default(*args: Any, **options: Any) -> Any:
        given = inspect.signature(load).bind(*args, **options)
        if given.arguments["upsample_primary"] == -1:
            given.arguments["upsample_primary"] = 1
        return load(*given.args, **given.kwargs)

    vars(module)["load_langpair_dataset"] = load_once_by_default
    return True


def widen_block_sizes(module: ModuleType) -> bool:
    """Sizes get 16 bits if the block size fits in them, although a whole line may be longer."""
    build = module.TokenBlockDataset._build_slice_indices

    @wraps(build)
    def build_slice_indices(*args: Any, **options: Any) -> Any:
        sizes, places, slices = build(*args, **options)
        exact = slices[:, 1] - slices[:, 0]
        wrapped = len(exact) and exact.max() > module.np.iinfo(sizes.dtype).max
        return exact if wrapped and mends("long-lines") else sizes, places, slices

    module.TokenBlockDataset._build_slice_indices = staticmethod(build_slice_indices)
    return True


def resume_before_remainder(module: ModuleType) -> bool:
    """With --skip-remainder-batch, a resumed epoch ends early by the batches that it had done."""
    start = module.EpochBatchIterator._get_iterator_for_epoch
    if not source_has(start, "total_num_itrs = len("):
        return False

    @wraps(start)
    def get_iterator(self: Any, *args: Any, **options: Any) -> Any:
        if not (self.skip_remainder_batch and options.get("offset")):
            return start(self, *args, **options)
        mends("remainder-resume")
        self.skip_remainder_batch = False
        try:
            iterator = start(self, *args, **options)
        finally:
            self.skip_remainder_batch = True
        return iterator and iterator.take(len(iterator) - 1)

    module.EpochBatchIterator._get_iterator_for_epoch = get_iterator
    return True

"""Repairs for what NumPy 2 has removed or changed."""

from __future__ import annotations

from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from .changes import mends
from .imports import Overlay


def _percentile(*args: Any, interpolation: str = "linear", **options: Any) -> Any:
    import numpy

    return numpy.percentile(*args, **{"method": interpolation, **options})


# What stands in for each name of numpy's, and the modules that use any of them.
RENAMED: dict[str, Any] = {
    "int": int,
    "float": float,
    "long": int,
    "compat": SimpleNamespace(long=int),
    "percentile": _percentile,
}
RENAMED_IN = (
    "fairseq.data.data_utils",
    "fairseq.data.language_pair_dataset",
    "fairseq.data.token_block_dataset",
    "fairseq.modules.dynamic_crf_layer",
)


def restore_names(module: ModuleType) -> bool:
    if "float" in vars(module.np):
        return False
    vars(module)["np"] = Overlay(module.np, **RENAMED)
    return True


def widen_offsets(module: ModuleType) -> bool:
    """A shard's sizes are int32, and NumPy 2 keeps their running sum so, even past 2 ** 31."""
    if (0 + module.np.int32(1)).itemsize > 4:
        return False
    index = module.MMapIndexedDataset.Index
    make_writer = index.writer.__func__

    @wraps(make_writer)
    def writer(*args: Any, **options: Any) -> Any:
        made = make_writer(*args, **options)
        pointers = made._get_pointers

        def wide_pointers(sizes: Any) -> Any:
            offsets = pointers(list(map(int, sizes)))
            # Only the sizes of merged shards are NumPy's.
            if len(offsets) and offsets[-1] >= 2**31 and module.np.int32 in map(type, sizes):
                mends("numpy-offsets")
            return offsets

        made._get_pointers = wide_pointers
        return made

    index.writer = classmethod(writer)
    return True

"""Repairs for what NumPy 2 has removed or changed."""

from __future__ import annotations

from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from .imports import Overlay


def _percentile(*args: Any, interpolation: str = "linear", **options: Any) -> Any:
    import numpy

    return numpy.percentile(*args, **{"method": interpolation, **options})


# What stands in for a name of numpy's, in which of fairseq's modules.
RENAMED: tuple[tuple[str, Any, tuple[str, ...]], ...] = (
    ("int", int, ("data.data_utils",)),
    ("float", float, ("modules.dynamic_crf_layer",)),
    (
        "compat",
        SimpleNamespace(long=int),
        ("data.language_pair_dataset", "data.token_block_dataset"),
    ),
    ("percentile", _percentile, ("data.data_utils",)),
)
RENAMED_IN = tuple(sorted({f"fairseq.{module}" for *_, modules in RENAMED for module in modules}))


def restore_names(module: ModuleType) -> bool:
    if "float" in vars(module.np):
        return False
    own = module.__name__.removeprefix("fairseq.")
    stand_ins = {name: stand_in for name, stand_in, modules in RENAMED if own in modules}
    vars(module)["np"] = Overlay(module.np, **stand_ins)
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
        made._get_pointers = lambda sizes: pointers(list(map(int, sizes)))
        return made

    index.writer = classmethod(writer)
    return True

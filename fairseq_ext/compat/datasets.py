"""What a data set and those inside it do with the epoch, and with the random streams."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from typing import Any

_PASSING_ON = {"set_epoch", "super", "hasattr", "getattr", "values", "items"}
_MAKING_ITEMS = ("__getitem__", "__getitem_cached__", "collater", "_collate")


def _is_part(value: Any) -> bool:
    from torch.utils.data import Dataset

    return isinstance(value, Dataset) or hasattr(type(value), "set_epoch")


def _held_in(value: Any) -> list[Any]:
    if _is_part(value):
        return [value]
    if not isinstance(value, (dict, list, tuple)):
        return []
    items: Any = value.values() if isinstance(value, dict) else value
    # By the first alone, since a list may have an entry for each of millions of lines.
    return list(items) if _is_part(next(iter(items), None)) else []


def _parts(dataset: Any) -> dict[str, list[Any]]:
    """By the attribute that holds them."""
    attributes = getattr(dataset, "__dict__", {})
    return {name: held for name, value in attributes.items() if (held := _held_in(value))}


def all_within(dataset: Any) -> list[Any]:
    """Itself too."""
    found, waiting = {}, [dataset]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            waiting += [inner for held in _parts(part).values() for inner in held]
    return list(found.values())


def _code_of(function: Any) -> Any:
    return getattr(inspect.unwrap(function), "__code__", None)


def _only_passes_on(code: Any, harmless: Iterable[str]) -> bool:
    """Whether this `set_epoch` stores nothing, and calls nothing but that of other data sets."""
    return (
        code is not None
        and set(code.co_names) <= {*_PASSING_ON, *harmless}
        and set(code.co_freevars) <= {"__class__"}
        and not any(map(inspect.iscode, code.co_consts))
        and not {"STORE_ATTR", "STORE_SUBSCR"} & {x.opname for x in dis.get_instructions(code)}
    )


def crops_at_random(dataset: Any) -> bool:
    import numpy as np
    from fairseq.data.shorten_dataset import RandomCropDataset

    if not isinstance(dataset, RandomCropDataset):
        return False
    # fairseq never takes the last crop, so one token too many leaves no choice.
    return bool(np.max(dataset.dataset.sizes, initial=0) > dataset.truncation_length + 1)


def depends_on_epoch(dataset: Any) -> bool:
    """Whether its items may change when `set_epoch` is called on it."""
    from fairseq.data import DenoisingDataset
    from fairseq.data.shorten_dataset import RandomCropDataset

    if type(dataset) is DenoisingDataset:
        # The epoch seeds NumPy, and all its other noise comes from torch.
        return dataset.rotate_ratio > 0
    if type(dataset) is RandomCropDataset:
        return crops_at_random(dataset) or depends_on_epoch(dataset.dataset)
    classes, own = type(dataset).__mro__, getattr(dataset, "__dict__", {})
    codes = [_code_of(vars(cls)["set_epoch"]) for cls in classes if "set_epoch" in vars(cls)]
    if not codes or "set_epoch" in own:
        return hasattr(dataset, "set_epoch")
    harmless = [*(x for x in own if not callable(own[x])), *(cls.__name__ for cls in classes)]
    if not all(_only_passes_on(code, harmless) for code in codes):
        return True
    parts, used = _parts(dataset), {name for code in codes for name in code.co_names}
    return any(depends_on_epoch(inner) for name in used & parts.keys() for inner in parts[name])


def seeds_numpy(dataset: Any) -> bool:
    """Whether it seeds the global stream for each item or batch."""
    from fairseq.data.shorten_dataset import RandomCropDataset

    if type(dataset) is RandomCropDataset:
        return crops_at_random(dataset)
    codes = (_code_of(getattr(type(dataset), name, None)) for name in _MAKING_ITEMS)
    return any(code and "numpy_seed" in code.co_names for code in codes)


def forget_items(dataset: Any) -> None:
    """Masked data sets cache their latest items, among them those of the trainer's dummy batch."""
    for part in all_within(dataset):
        for name in _MAKING_ITEMS:
            if clear := getattr(getattr(type(part), name, None), "cache_clear", None):
                clear()

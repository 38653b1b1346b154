"""The classes of a `sentence_prediction` task, under the user's own names."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..files import InputError
from ..files.manifest import read_manifest

_USUALLY_POSITIVE = ("1", "true", "yes", "positive", "pos")


def class_names(task: Any) -> list[str]:
    """In the order of the logits. A class that the data lacks is named by its index."""
    names = read_manifest(Path(task.cfg.data), "data").get("labels")
    if names is None:
        dictionary = task.label_dictionary
        symbols = dictionary.symbols[dictionary.nspecial :]
        names = [s for s in symbols if s != "<mask>" and not s.startswith("madeupword")]
    classes = task.cfg.num_classes
    if len(names) > classes:
        raise InputError(f"--num-classes is {classes}, but {task.cfg.data} has {len(names)} labels")
    return [*names, *(f"<class {index}>" for index in range(len(names), classes))]


def class_index(names: Sequence[str], name: str, flag: str) -> int:
    if name not in names:
        shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        raise InputError(f"{flag} names {name!r}, which is not a label (labels: {shown})")
    return names.index(name)


def positive_class(names: Sequence[str], chosen: str | None) -> int | None:
    """The class whose F1 is `f1`. Of two, the default is one named like "1", else the second."""
    if chosen is not None:
        return class_index(names, str(chosen), "--positive-label")
    if len(names) != 2:
        return None
    return next((i for i, name in enumerate(names) if name.lower() in _USUALLY_POSITIVE), 1)


def data_fingerprint(task: Any) -> str:
    """Differs between data folders that give words or labels different numbers."""
    symbols = [*task.source_dictionary.symbols, *task.label_dictionary.symbols]
    return hashlib.sha256("\n".join(symbols).encode()).hexdigest()

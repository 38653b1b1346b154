"""The classes of a `sentence_prediction` task, under the user's own names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...compat.older import settings_of
from ...files import InputError
from ...files.manifest import read_manifest

_USUALLY_POSITIVE = ("1", "true", "yes", "positive", "pos")


class ClassNames(list[str]):
    def find(self, name: str, flag: str) -> int:
        """The index of a label that the user gave to `flag`."""
        if name not in self:
            shown = ", ".join(self[:20]) + (", ..." if len(self) > 20 else "")
            raise InputError(f"{flag} names {name!r}, which is not a label (labels: {shown})")
        return self.index(name)

    def positive(self, chosen: str | None = None) -> int | None:
        """The class whose F1 is `f1`. Of two, it is one named like "1", else the second."""
        if chosen is not None:
            return self.find(str(chosen), "--positive-label")
        if len(self) != 2:
            return None
        return next((i for i, name in enumerate(self) if name.lower() in _USUALLY_POSITIVE), 1)


def class_names(task: Any) -> ClassNames:
    """In the order of the logits. A class that the data lacks is named by its index."""
    cfg = settings_of(task)
    names = read_manifest(Path(cfg.data), "data").get("labels")
    if names is None:
        dictionary = task.label_dictionary
        symbols = dictionary.symbols[dictionary.nspecial :]
        names = [s for s in symbols if s != "<mask>" and not s.startswith("madeupword")]
    classes = cfg.num_classes
    if len(names) > classes:
        raise InputError(f"--num-classes is {classes}, but {cfg.data} has {len(names)} labels")
    return ClassNames([*names, *(f"<class {index}>" for index in range(len(names), classes))])

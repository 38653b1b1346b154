"""Which of a model's classes a label in another table means."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable


def _key(label: str) -> str:
    # A spreadsheet makes true TRUE, and pandas makes 1 1.0 in a column that has gaps.
    plain = unicodedata.normalize("NFKC", label).casefold()
    plain = plain.removesuffix(".") or plain
    return re.sub(r"^(-?\d+)\.0$", r"\1", plain)


class LabelNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._names, self._alike = dict.fromkeys(names), dict[str, list[str]]()
        for name in self._names:
            self._alike.setdefault(_key(name), []).append(name)

    def find(self, label: str) -> str | None:
        """The class of that name, or else the only one that differs in how it is written."""
        if label in self._names:
            return label
        alike = self._alike.get(_key(label), [])
        return alike[0] if len(alike) == 1 else None

    def look_alikes(self) -> list[list[str]]:
        return [names for names in self._alike.values() if len(names) > 1]

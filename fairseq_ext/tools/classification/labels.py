"""Which of a model's classes a label in another table means."""

from __future__ import annotations

import re
from collections.abc import Iterable


def _key(label: str) -> str:
    # A spreadsheet makes true TRUE, and pandas makes 1 1.0 in a column that has gaps.
    return re.sub(r"^(-?\d+)\.0$", r"\1", label.casefold())


class LabelNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._names, self._alike = set(names), dict[str, str | None]()
        for name in self._names:
            self._alike[_key(name)] = None if _key(name) in self._alike else name

    def find(self, label: str) -> str | None:
        """The class of that name, or else the only one that differs in how it is written."""
        return label if label in self._names else self._alike.get(_key(label))

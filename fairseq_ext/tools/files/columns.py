"""Finding the text and label columns among a table's names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

_USUAL_PAIRS = (("text_a", "text_b"), ("sentence1", "sentence2"), ("premise", "hypothesis"))
_USUAL_TEXTS = (("text",), ("text_a",), ("sentence",))
_USUAL_LABELS = ("label", "labels", "category", "class", "intent", "target", "score")


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Columns:
    """The names that a table's columns may have, best first. Case and spacing do not matter."""

    texts: tuple[tuple[str, ...], ...] = _USUAL_PAIRS + _USUAL_TEXTS
    labels: tuple[str, ...] = _USUAL_LABELS
    label_required: bool = False
    label_kind: str = "label"
    """What that column holds, as its flag names it: label, target or audio."""

    @classmethod
    def of(
        cls, texts: Sequence[str] = (), label: str | None = None, required: bool = False
    ) -> Columns:
        """The user's names where given, else the usual ones."""
        usual = cls()
        return cls(
            (tuple(texts),) if texts else usual.texts,
            (label,) if label else usual.labels,
            required or bool(label),
        )

    @classmethod
    def like(cls, texts: Sequence[str], label: str | None, count: int) -> Columns:
        """`count` text columns, preferably named as they were in training."""
        choices = (tuple(texts), *_USUAL_PAIRS, *_USUAL_TEXTS)
        labels = (label, *_USUAL_LABELS) if label else _USUAL_LABELS
        return cls(tuple(choice for choice in choices if len(choice) == count), labels)

    @staticmethod
    def same(first: Sequence[str], second: Sequence[str]) -> bool:
        return list(map(_key, first)) == list(map(_key, second))

    @staticmethod
    def places(names: Sequence[str], others: Sequence[str]) -> list[int] | None:
        """Where each of `names` is among `others`. None unless those are the same names."""
        keys, found = list(map(_key, names)), list(map(_key, others))
        if keys == found:
            return list(range(len(keys)))
        is_shuffled = sorted(keys) == sorted(found) and len(set(keys)) == len(keys)
        return [found.index(key) for key in keys] if is_shuffled else None

    @cached_property
    def _text_keys(self) -> set[str]:
        return {_key(name) for choice in self.texts for name in choice}

    def names_a_text(self, cells: Sequence[str]) -> bool:
        """A quick test that every header passes."""
        return not self._text_keys.isdisjoint(map(_key, cells))

    @property
    def numbered(self) -> bool:
        return self.texts[0][0].isdecimal()

    def find(self, names: Sequence[str]) -> tuple[list[int], int | None]:
        """The positions of the texts (empty if there are none), and of the label."""
        keys = [name and _key(name) for name in names]
        texts = next((t for t in self.texts if all(_key(name) in keys for name in t)), ())
        positions = [keys.index(_key(name)) for name in texts]
        labels = (keys.index(_key(name)) for name in self.labels if _key(name) in keys)
        return positions, next((index for index in labels if index not in positions), None)

    def problem(self, names: Sequence[str]) -> str | None:
        texts, label = self.find(names)
        found = ", ".join(repr(name[:40]) for name in names[:20])
        if not texts:
            wanted = " or ".join(" and ".join(choice) for choice in self.texts)
            return f"no text column named {wanted} among {found}; name yours with --text-column"
        if label is None and self.label_required:
            wanted, kind = " or ".join(self.labels), self.label_kind
            return f"no {kind} column named {wanted} among {found}; name yours with --{kind}-column"
        keys = [_key(name) for name in names]
        for index in (*texts, label):
            if index is not None and keys.count(keys[index]) > 1:
                return f"two columns are named {names[index]!r}; rename or remove one"
        return None

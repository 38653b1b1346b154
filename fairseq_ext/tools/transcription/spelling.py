"""A text in the case and the punctuation that a recogniser has."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

_APOSTROPHES = "'\u2019"
# Persian and the Indic scripts spell with these two.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


def without_punctuation(character: str, known: Collection[str]) -> str:
    """What stands for a character that the recogniser lacks."""
    if character in _APOSTROPHES:
        return "'" if "'" in known else ""
    kind = unicodedata.category(character)
    if kind in ("Cc", "Cf") and character not in _JOINERS:
        return ""
    # A bar ends a word in fairseq's labels.
    return " " if kind.startswith("P") or character == "|" else character


def _upper(character: str) -> str:
    """A letter such as ß has no capital of its own, and stays."""
    return character.upper() if len(character.upper()) == 1 else character


class Spelling:
    """Turns transcripts into labels, for a head that has `letters` and can gain more."""

    def __init__(self, letters: Sequence[str]) -> None:
        self._known = set(letters or "'") - {"|"}
        small = any(_upper(x) != x for x in self._known if len(x) == 1)
        capital = any(x.isupper() for x in self._known if len(x) == 1)
        self.case = "mixed" if small and capital else "upper" if capital else "lower"
        self.removed = Counter[str]()

    def __call__(self, transcript: str) -> str:
        """Each word's letters and then a bar, with spaces between them all."""
        text = transcript.lower() if self.case == "lower" else transcript
        written = []
        for character in " ".join(text.split()):
            character = _upper(character) if self.case == "upper" else character
            known = character in self._known
            written.append(character if known else without_punctuation(character, self._known))
            if written[-1] != character and not written[-1].strip():
                self.removed[character] += 1
        return " ".join("".join(f"{word}|" for word in "".join(written).split()))

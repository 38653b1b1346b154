"""A text in the case and the punctuation that a recogniser has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

import regex

_DOTTED, _DOTLESS = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "\N{LATIN SMALL LETTER DOTLESS I}"
# Persian and the Indic scripts spell with these two.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
# The first group that matches says what a character is in its place.
_SIGNS = regex.compile(
    r"""
    # Single quotes that come as a pair.
    (?P<quote> (?<!\w) [\u2018\u201a] | (?<= (?<!\w) [\u2018\u201a] [^\u2018\u201a]{1,500} )
                                        [\u2018\u2019] (?!\w) )
    # Uzbek's o' and g' are letters of their own.
    | (?P<uzbek> (?<=[oOgG]) (?: \u2018 | ` (?=\p{L}) ) )
    | (?P<apostrophe> ['\u2019] | (?<=[\p{L}\p{M}]) [\u2018\u201b\u2032]
                      | (?<=[\p{L}\p{M}]) [`\u00b4] (?=\p{L}) )
    # Catalan's middle dot, Hebrew's geresh and gershayim, and the signs within a number.
    | (?P<spelling> (?<=[lL]) \u00b7 (?=[lL]) | [\u05f3\u05f4] | (?<=\d) [.,] (?=\d)
                    | (?<=\p{Hebrew}) " (?=\p{Hebrew}) )
    # Armenian puts its marks of a question or of stress inside a word.
    | (?P<silent> [\u055a-\u055c\u055e\u055f\p{Cc}\p{Cf}] )
    # A bar ends a word in fairseq's labels.
    | (?P<punctuation> [\p{P}|] )
    """,
    regex.VERBOSE,
)


def _is_turkic(counts: Mapping[str, int]) -> bool:
    """Whether i has a dot in both cases or in neither, as in Turkish, and not just in a name."""
    special, usual = (sum(counts.get(x, 0) for x in two) for two in (_DOTTED + _DOTLESS, "Ii"))
    return 10 * special > usual


def _upper(character: str) -> str:
    """A letter with no capital of its own stays: ß, and outside Turkic the dotless i."""
    return character if len(character.upper()) > 1 or character == _DOTLESS else character.upper()


class Spelling:
    """Turns transcripts into labels, for a head that has `letters` and can gain more.

    `counts` are those of the corpus's characters. Without them, each transcript is judged alone.
    """

    def __init__(self, letters: Collection[str], counts: Mapping[str, int] | None = None) -> None:
        self._known, self._counts = set(letters or "'") - {"|"}, counts
        small = any(_upper(x) != x for x in self._known if len(x) == 1)
        capital = any(x.isupper() for x in self._known if len(x) == 1)
        self.case = "mixed" if small and capital else "upper" if capital else "lower"
        self.removed = Counter[str]()

    def __call__(self, transcript: str) -> str:
        """Each word's letters and then a bar, with spaces between them all."""
        return " ".join("".join(f"{word}|" for word in self.words(transcript)))

    def words(self, transcript: str) -> list[str]:
        text = self.in_case(" ".join(transcript.split()), self.case)
        return _SIGNS.sub(self._written, text).split()

    def in_case(self, text: str, case: str) -> str:
        is_turkic = _is_turkic(self._counts or Counter(text))
        if case == "lower":
            # Python would keep the capital's dot as a character of its own.
            return (
                (text.replace("I", _DOTLESS) if is_turkic else text).replace(_DOTTED, "i").lower()
            )
        if case == "upper":
            text = text.replace("i", _DOTTED).replace(_DOTLESS, "I") if is_turkic else text
            return "".join(map(_upper, text))
        return text

    def _written(self, match: regex.Match[str]) -> str:
        sign, kind = match[0], match.lastgroup
        if sign in self._known or sign in _JOINERS or kind == "spelling":
            return sign
        if kind == "uzbek":
            return next((x for x in "\u02bb\u2018" if x in self._known), "'")
        if kind == "apostrophe" and (own := [x for x in "'\u2019" if x in self._known]):
            return own[0]
        self.removed[sign] += 1
        return "" if kind in ("apostrophe", "silent") else " "

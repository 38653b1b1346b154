"""Text to token ids, in the same way for `prepare` and `predict`."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import regex

from ...adapters.model import Trained
from ..files.tokeniser import read_tokeniser

Tokeniser = Callable[[Sequence[str]], list[list[int]]]
"""Gives each text's ids, with no special tokens."""

# Scripts without spaces are split into characters.
_WORD = regex.compile(r"(?V1)[\w--\p{Han}--\p{Hiragana}--\p{Katakana}--\p{Thai}]+|\S")


# Prepared folders depend on their rule, so each has a name in the manifest. A rule gives what it
# replaces in lower-cased text. Python makes the dot of a Turkish İ a character of its own.
WORD_RULES: dict[str, dict[str, str]] = {
    "words": {},
    "words-2": {"i\N{COMBINING DOT ABOVE}": "i"},
}
NEWEST_RULE = "words-2"


def words(text: str, rule: str = NEWEST_RULE) -> list[str]:
    text = unicodedata.normalize("NFKC", text).lower()
    for old, new in WORD_RULES[rule].items():
        text = text.replace(old, new)
    return _WORD.findall(text)


def dictionary_tokeniser(dictionary: Any, split: Callable[[str], list[str]]) -> Tokeniser:
    # A text that spells out "<pad>" must not become padding.
    ids = {
        word: index for word, index in dictionary.indices.items() if index >= dictionary.nspecial
    }
    unknown = dictionary.unk()
    return lambda texts: [[ids.get(word, unknown) for word in split(text)] for text in texts]


def hugging_face_tokeniser(
    folder: Path, vocab_size: int, trained: Trained | None = None
) -> Tokeniser:
    """With `trained`, the ids are those of that model's dictionary."""
    tokeniser = read_tokeniser(folder, vocab_size)
    tokeniser.no_truncation()
    tokeniser.no_padding()
    tokeniser.encode_special_tokens = True
    own = None if trained is None else trained.ids_for(tokeniser)

    def tokenise(texts: Sequence[str]) -> list[list[int]]:
        rows = [row.ids for row in tokeniser.encode_batch(list(texts), add_special_tokens=False)]
        return rows if own is None else [[own[number] for number in row] for row in rows]

    return tokenise

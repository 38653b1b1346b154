"""The text that a binarised corpus was made from, which still has the words that became <unk>."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _candidates(stem: Path, lines: int) -> Iterator[Path]:
    """For `valid.de-en.en`: that name, `valid.en` beside it, and what fairseq-preprocess read."""
    split, *_, language = stem.name.split(".") * 2
    yield from (stem, stem.with_name(f"{split}.{language}"))
    log = stem.with_name("preprocess.log")
    text = log.read_text(errors="replace") if log.is_file() else ""
    # The log has paths from a working directory that it does not name.
    folders = [Path.cwd(), *stem.absolute().parents]
    for name in re.findall(rf"\[{re.escape(language)}\] (.+): {lines} sents", text)[::-1]:
        yield from (folder / name for folder in folders)


def _lines_with_unknowns(path: Path, corpus: Any, dictionary: Any) -> dict[int, str]:
    """Empty unless the file is the corpus's text."""
    found, number = {}, -1
    with path.open(encoding="utf-8") as file:
        for number, line in enumerate(file):
            if number == len(corpus):
                return {}
            tokens = [dictionary.index(word) for word in line.split()]
            if dictionary.unk() in tokens:
                if corpus[number].tolist() != [*tokens, dictionary.eos()]:
                    return {}
                found[number] = line
    return found if number + 1 == len(corpus) else {}


def original_lines(stem: Path, corpus: Any, dictionary: Any) -> dict[int, str]:
    """By number, those that have an unknown word. Empty if the text cannot be had."""
    for path in dict.fromkeys(_candidates(stem, len(corpus))):
        try:
            if path.is_file() and (found := _lines_with_unknowns(path, corpus, dictionary)):
                return found
        except (OSError, UnicodeError):
            continue
    return {}

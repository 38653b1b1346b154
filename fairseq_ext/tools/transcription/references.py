"""The words that a recogniser should have written."""

from __future__ import annotations

import logging
import unicodedata
from collections import Counter

from fairseq.data.data_utils import post_process

from ...files import InputError
from ...files.text import TextFile
from .recogniser import Recogniser
from .spelling import Spelling

logger = logging.getLogger(__name__)

# What shows that a file has the units of fairseq's label files, and not plain words.
_MARKS = {"letter": " | ", "sentencepiece": "▁", "wordpiece": " _", "subword_nmt": "@@ "}


def _as_the_model_writes(line: str, known: set[str], spelling: Spelling) -> str:
    """As `prepare` spells it. A letter that the model has only in the other case takes that."""

    def written(letter: str) -> str:
        cases = (spelling.in_case(letter, case) for case in ("mixed", "lower", "upper"))
        return next(filter(known.issuperset, (*cases, letter.replace("ß", "SS"))), letter)

    return "".join(x if x in known else written(x) for x in " ".join(spelling.words(line)))


def read_references(file: TextFile, clips: int, recogniser: Recogniser) -> list[list[str]]:
    """They are compared as text, so a unit that the dictionary lacks never matches its <unk>."""
    lines, dictionary = [" ".join(line.split()) for line in file], recogniser.dictionary
    while len(lines) > clips and not lines[-1]:
        lines.pop()
    if len(lines) != clips:
        raise InputError(
            f"{file.path} has {len(lines)} lines for {clips} clips; give one reference for each "
            "clip, in their order"
        )
    mark = _MARKS.get(recogniser.joining)
    if file.path.suffix == f".{recogniser.labels}" or any(mark and mark in f" {x} " for x in lines):
        lines = [post_process(line, recogniser.joining) for line in lines]
    known = {" ", *"".join(dictionary.symbols[dictionary.nspecial :]).replace("madeupword", "")}
    composed = unicodedata.is_normalized("NFC", "".join(dictionary.symbols))
    lines = [unicodedata.normalize("NFC", line) if composed else line for line in lines]
    counts = Counter("".join(lines))
    counts.update(dict(zip(dictionary.symbols, dictionary.count, strict=True)))
    spelling = Spelling(known, counts)
    fitted = [_as_the_model_writes(line, known, spelling) for line in lines]
    if not "".join(fitted).strip():
        raise InputError(f"{file.path} has no words; give each clip's transcript on its line")
    if fitted != lines:
        logger.warning(
            f"{file.path} is compared in the case and the punctuation that the model has"
        )
    if unknown := sorted(set("".join(fitted)) - known):
        logger.warning(
            f"{file.path} has characters that the model cannot write, so their words count as "
            f"errors: {' '.join(unknown[:20])}"
        )
    return [line.split() for line in fitted]

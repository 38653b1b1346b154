"""From tokens to the text that a metric compares."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from fairseq import utils

from ...compat.older import settings_of
from .subwords import JOINERS, usual_joining, without_byte_pieces

logger = logging.getLogger(__name__)

JOININGS = ("auto", *JOINERS)
# Of Unicode's private use, so that it matches nothing that a model writes.
_LOST_WORD = "\ue000"
_NO_WORD = re.compile(r"madeupword\d+|<[^>]+>|\[.+\]|__.+__")
_MOSES = {"&apos;", "&apos;s", "&quot;", "@-@"}
# Speech units are numbers too, and lower.
_LOWEST_BPE_SIZE = 30_000


def _words(dictionary: Any) -> list[str]:
    return [x for x in dictionary.symbols[dictionary.nspecial :] if not _NO_WORD.fullmatch(x)]


def _used(words: list[str], seen: Collection[int], dictionary: Any) -> list[str]:
    """A joined dictionary has the source's words too. All of them if no target has been seen."""
    return [word for word in words if dictionary.index(word) in seen] or words


def _are_numbers(words: Sequence[str]) -> bool:
    return bool(words) and all(word.isdecimal() for word in words)


def _numbered_pieces(task: Any, words: Sequence[str]) -> dict[str, str]:
    """What the numbers of a byte-level BPE stand for. Empty if they may be speech units."""
    data = Path(utils.split_paths(settings_of(task).data)[0]).absolute()
    files, is_bpe = [data / "encoder.json", data / "vocab.json"], False
    if max(map(int, words)) >= _LOWEST_BPE_SIZE:
        # Where fairseq's recipes for BART and RoBERTa leave it.
        files += [data.parent / "encoder.json", data.parent / "gpt2_bpe/encoder.json"]
        is_bpe = True
    for file in filter(Path.is_file, files):
        return {str(n): piece for piece, n in json.loads(file.read_bytes()).items()}
    if is_bpe:
        raise ValueError(
            "the target dictionary has numbers for words, so the output is no text; put their "
            f"encoder.json into {data}, give the --bpe that made them, such as --bpe gpt2, or "
            "compare numbers: --generation-post-process none"
        )
    return {}


def job_speller(
    task: Any, cfg: Any, dictionary: Any, joining: str, seen: Collection[int] = ()
) -> Speller:
    """With the decoders of `fairseq-generate`: --bpe and --tokenizer, or a speech config's."""
    job = cfg._get_root() if hasattr(cfg, "_get_root") else None
    bpe, words = task.build_bpe(getattr(job, "bpe", None)), _words(dictionary)
    words = words if _are_numbers(words) else _used(words, seen, dictionary)
    numbered = joining in ("auto", "gpt2") and bpe is None and _are_numbers(words)
    return Speller(
        dictionary,
        joining,
        bpe=bpe,
        tokenizer=task.build_tokenizer(getattr(job, "tokenizer", None)),
        pieces=_numbered_pieces(task, words) if numbered else None,
        seen=seen,
    )


class Speller:
    """`joining` is one of `JOININGS`. `bpe` and `tokenizer` decode after it.

    `pieces` are what the words stand for, if they are the numbers of a byte-level BPE.
    `seen` are the tokens that targets are known to have.
    """

    def __init__(
        self,
        dictionary: Any,
        joining: str,
        *,
        bpe: Any = None,
        tokenizer: Any = None,
        pieces: Mapping[str, str] | None = None,
        seen: Collection[int] = (),
    ) -> None:
        words = _words(dictionary)
        used = _used(words, seen, dictionary)
        self._as_they_are = joining == "none" and bpe is None
        if joining == "auto":
            joining = "none" if bpe else "gpt2" if pieces else usual_joining(used, words)
            how = type(bpe).__name__ if bpe else f"--generation-post-process {joining}"
            logger.info(f"generated subwords are joined by {how}")
        if tokenizer is None and not _MOSES.isdisjoint(used):
            logger.info(
                "the targets were tokenised by Moses, and are scored as your files have them; "
                "--tokenizer moses scores them detokenised"
            )
        self._dictionary, self._join, self._pieces = dictionary, JOINERS[joining], pieces or {}
        self._bpe, self._tokenizer = bpe, tokenizer
        self._numbers = _are_numbers(used)
        self._silent = {dictionary.pad(), dictionary.bos(), dictionary.eos()}

    def __call__(self, tokens: Iterable[int], unknown: Iterable[str] | None = None) -> str:
        """For a reference, `unknown` has the words that became `<unk>`, if they are known."""
        dictionary, real, words = self._dictionary, iter(unknown or ()), []
        for token in tokens:
            if token == dictionary.unk() and unknown is not None:
                words.append(next(real, _LOST_WORD))
            elif token not in self._silent:
                words.append(dictionary[token])
        if not self._as_they_are:
            words = without_byte_pieces([self._pieces.get(word, word) for word in words])
        text = self._decoded(self._join(" ".join(words)))
        return text if self._tokenizer is None else self._tokenizer.decode(text)

    def _decoded(self, text: str) -> str:
        if self._bpe is None:
            return text
        if not self._numbers:
            return self._bpe.decode(text)
        # Such a BPE fails on any other word, as on those with which a dictionary is filled up.
        runs = groupby(text.split(), str.isdecimal)
        return "".join(self._bpe.decode(" ".join(x)) if ids else "".join(x) for ids, x in runs)

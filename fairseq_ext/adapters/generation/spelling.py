"""From tokens to the text that a metric compares."""

from __future__ import annotations

import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.data import encoders
from fairseq.data.data_utils import post_process

from ...compat.older import settings_of

logger = logging.getLogger(__name__)

JOININGS = (
    "auto",
    "none",
    "subword_nmt",
    "sentencepiece",
    "wordpiece",
    "letter",
    "silence",
    "_EOW",
)
# One character each, of Unicode's private use, so that not even chrF matches a part of them.
_UNKNOWN_IN_REFERENCE, _UNKNOWN_IN_HYPOTHESIS = "\ue000", "\ue001"
_NO_WORD = re.compile(r"madeupword\d+|<.+>|\[.+\]|__.+__")
# Speech units are numbers too, and fewer.
_FEWEST_BPE_NUMBERS = 30_000


def _words(dictionary: Any) -> list[str]:
    return [x for x in dictionary.symbols[dictionary.nspecial :] if not _NO_WORD.fullmatch(x)]


def job_decoders(task: Any, cfg: Any, dictionary: Any) -> list[Any]:
    """Those that `fairseq-generate` would apply: of --bpe and --tokenizer, or a speech config's."""
    job = cfg._get_root() if hasattr(cfg, "_get_root") else None
    bpe = task.build_bpe(getattr(job, "bpe", None))
    if bpe is None and all(word.isdecimal() for word in _words(dictionary)):
        data = settings_of(task).data
        files = [Path(utils.split_paths(data)[0], x) for x in ("encoder.json", "vocab.bpe")]
        if all(file.is_file() for file in files):
            paths = {"gpt2_encoder_json": str(files[0]), "gpt2_vocab_bpe": str(files[1])}
            bpe = encoders.build_bpe(Namespace(bpe="gpt2", **paths))
    tokenizer = task.build_tokenizer(getattr(job, "tokenizer", None))
    return [bpe, tokenizer]


def _usual_joining(dictionary: Any) -> str:
    words = _words(dictionary)
    if len(words) >= _FEWEST_BPE_NUMBERS and all(word.isdecimal() for word in words):
        raise ValueError(
            "the target dictionary has numbers for words, so the output is no text; give the --bpe "
            "that made them, such as --bpe gpt2, or compare numbers: --generation-post-process none"
        )
    long = sum(len(word) > 1 for word in words)
    starts, inner = sum(x.startswith("▁") for x in words), sum(x.endswith("@@") for x in words)
    # Text from the web has a stray mark now and then.
    if starts > inner and 100 * starts >= long:
        return "sentencepiece"
    return "subword_nmt" if inner else "letter" if "|" in words and not long else "none"


class Speller:
    """`joining` is one of fairseq's --post-process. `bpe` and `tokenizer` decode after it."""

    def __init__(
        self, dictionary: Any, joining: str, bpe: Any = None, tokenizer: Any = None
    ) -> None:
        if joining == "auto":
            joining = "none" if bpe else _usual_joining(dictionary)
            how = type(bpe).__name__ if bpe else f"--generation-post-process {joining}"
            logger.info(f"generated subwords are joined by {how}")
        self._joining, self._decoders = joining, [x for x in (bpe, tokenizer) if x is not None]
        self._unknown = dictionary.unk_word
        self._silent = {dictionary.pad(), dictionary.bos(), dictionary.eos()}
        # A BPE's decoder may fail on the words with which fairseq fills a dictionary up.
        self._symbols: Sequence[str] = [
            self._unknown if bpe and x.startswith("madeupword") else x for x in dictionary.symbols
        ]

    def __call__(self, tokens: Iterable[int], *, reference: bool = False) -> str:
        symbols = self._symbols
        words = (
            symbols[x] if x < len(symbols) else self._unknown
            for x in tokens
            if x not in self._silent
        )
        text = post_process(" ".join(words), self._joining)
        for decoder in self._decoders:
            text = decoder.decode(text)
        mark = _UNKNOWN_IN_REFERENCE if reference else _UNKNOWN_IN_HYPOTHESIS
        return text.replace(self._unknown, mark)

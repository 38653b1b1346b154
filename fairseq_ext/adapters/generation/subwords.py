"""The kinds of subword that words show by their marks, and how each is joined."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby

from fairseq.data.data_utils import post_process
from fairseq.data.encoders.byte_utils import BCHAR_TO_BYTE
from fairseq.data.encoders.bytes import Bytes
from fairseq.data.encoders.gpt2_bpe_utils import bytes_to_unicode

_GPT2_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
# No text in UTF-8 has these, however it is cut.
_NOT_UTF8 = re.compile(rb"[\xc0\xc1\xf5-\xff]|[\x00-\x7f][\x80-\xbf]|[\xc2-\xf4][^\x80-\xbf]")


def _gpt2(text: str) -> str:
    parts = (bytes([_GPT2_BYTES[x]]) if x in _GPT2_BYTES else x.encode() for x in text if x != " ")
    return b"".join(parts).decode(errors="replace").strip()


def _bytes(text: str) -> str:
    # fairseq's decoder would drop the mark of an unknown word.
    parts = re.split("([\ue000-\uf8ff])", text)
    return "".join(x if n % 2 else Bytes.decode(x) for n, x in enumerate(parts)).strip()


# How each kind writes "café":
#   subword_nmt  caf@@ é     sentencepiece  ▁caf é     wordpiece  _caf é     letter  c a f é |
#   bert         caf ##é     opennmt        caf￭ é     gpt2       Ġcaf Ã©    bytes   ▁caf Ã©
#   _EOW         caf é_EOW   </w>           caf é</w>
JOINERS: dict[str, Callable[[str], str]] = {
    **{
        name: partial(post_process, symbol=name)
        for name in (
            "none",
            "subword_nmt",
            "sentencepiece",
            "wordpiece",
            "letter",
            "silence",
            "_EOW",
        )
    },
    "bert": lambda text: text.replace(" ##", ""),
    "opennmt": partial(re.compile(" ?￭ ?").sub, ""),
    "gpt2": _gpt2,
    "bytes": _bytes,
    "</w>": lambda text: text.replace(" ", "").replace("</w>", " ").strip(),
}
# Each kind's mark, and the least share of the words that have it. Whole words have some by chance.
_MARKS = {
    "sentencepiece": ("▁.*|.*▁", 0.01),
    "subword_nmt": (".*[^@]@@", 0),
    "opennmt": ("￭.+|.+￭", 0),
    "gpt2": ("Ġ.*", 0.1),
    "bert": (r"##\w+", 0.05),
    "wordpiece": ("_.*", 0.25),
    "_EOW": (".*_EOW", 0.01),
    "</w>": (".*</w>", 0.01),
}
# These mark only the words that they split, so a text may show none of their marks.
_MARK_SPLITS = ("subword_nmt", "opennmt", "bert")


def _are_bytes(words: Sequence[str]) -> bool:
    """fairseq writes most bytes as Latin-1 does, so French or German could pass for them."""
    used = set("".join(words)) - {"▁"}
    if not used <= BCHAR_TO_BYTE.keys() or not any(x == "Ã" or x > "ÿ" for x in used):
        return False
    pieces = (bytes(BCHAR_TO_BYTE[x] for x in word.replace("▁", " ")) for word in words)
    continues = any(0x80 <= BCHAR_TO_BYTE[x] < 0xC0 for x in used)
    return continues and not any(map(_NOT_UTF8.search, pieces))


def _marked(words: Sequence[str], kinds: Iterable[str]) -> dict[str, int]:
    """How many words have each kind's mark, if enough do."""
    long, found = sum(len(word) > 1 for word in words), {}
    for name in kinds:
        mark, share = _MARKS[name]
        count = sum(map(bool, map(re.compile(mark).fullmatch, words)))
        if count and count >= share * long:
            found[name] = count
    return found


def usual_joining(used: Sequence[str], words: Sequence[str]) -> str:
    """The key of `JOINERS` for targets that have `used` these of a dictionary's `words`."""
    found = _marked(used, _MARKS)
    if not found and "|" in used and all(len(word) == 1 for word in used):
        return "letter"
    found = found or _marked(words, _MARK_SPLITS)
    joining = max(found, key=found.__getitem__, default="none")
    are_bytes = joining == "sentencepiece" and (_are_bytes(used) or _are_bytes(words))
    return "bytes" if are_bytes else joining


def without_byte_pieces(pieces: Sequence[str]) -> list[str]:
    """SentencePiece spells a character that it lacks as `<0xC3> <0xA9>`."""
    words: list[str] = []
    for are_bytes, run in groupby(pieces, lambda piece: bool(_BYTE_PIECE.fullmatch(piece))):
        if are_bytes:
            text = bytes(int(piece[3:5], 16) for piece in run).decode(errors="surrogateescape")
            # As in SentencePiece, each byte that fits no character becomes one U+FFFD.
            words.append(re.sub("[\udc80-\udcff]", "\ufffd", text).replace(" ", "▁"))
        else:
            words.extend(run)
    return words

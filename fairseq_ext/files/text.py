"""Lines of text, whatever the encoding and the line ends."""

from __future__ import annotations

import codecs
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from . import InputError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1_000_000

_MAX_CHAOS = 0.2  # the library's own default
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_FIX = "save it as UTF-8 text, or name its encoding with --encoding"


def _encoding_of(path: Path) -> str:
    """The library's choice. It is not asked about UTF-8, which it takes for others at times."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        blocks = filter(_UNDECODED.search, iter(lambda: file.read(2**18), ""))
        if (first := next(blocks, None)) is None:
            return "utf_8"
    unmarked = ["utf_16_le", "utf_16_be"] if "\0" in first else ["cp1252"]
    best = charset_normalizer.from_path(
        path,
        cp_isolation=["utf_32", "utf_16", "utf_8", *unmarked],
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if best is None or not (best.bom or best.chaos < _MAX_CHAOS):
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or holds NUL "
            f"characters, as workbooks and archives do; {_FIX}"
        )
    if not best.bom and best.encoding != "utf_8":
        shown = best.encoding.replace("cp", "Windows-").replace("_", "-").replace("utf", "UTF")
        logger.warning(f"{path} is not UTF-8; reading it as {shown}")
    return best.encoding


class TextFile:
    """A file's lines, each ending in a plain newline except perhaps the last. Can be re-read."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_file():
            fault = "is not a regular file" if path.exists() else "does not exist"
            raise InputError(f"{path} {fault}; give the path of a text file")
        try:
            self.path, self.encoding = path, codecs.lookup(encoding or _encoding_of(path)).name
        except LookupError:
            raise InputError(f"unknown --encoding {encoding!r}; try utf-8 or cp1252") from None

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def __iter__(self) -> Iterator[str]:
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                for number, line in enumerate(iter(lambda: file.readline(2**21), ""), 1):
                    if len(line.rstrip("\n")) > MAX_ROW_CHARACTERS:
                        limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
                        raise self.error(number, f"longer than {limit}; split or shorten it")
                    if ("\0" in line or not line.isascii()) and _UNDECODED.search(line):
                        raise self.error(number, f"holds a NUL, or is not {self.encoding}; {_FIX}")
                    # Files joined with `cat` have a byte-order mark in the middle too.
                    yield line.lstrip("\ufeff")
            except UnicodeError as error:
                raise InputError(f"{self.path} is cut short or is not {self.encoding}") from error

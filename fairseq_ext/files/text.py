"""Lines of text, whatever the encoding and the line ends."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from . import InputError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1_000_000

_EXAMINED_BYTES = 2**23
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Candidates only so that they are not taken for Windows-1252. A guess among them is too unsure.
_OTHERS = (
    *("mac-roman", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258"),
    *("cp866", "cp874", "koi8-r", "cp932", "euc-jp", "cp949", "gb18030", "big5"),
)
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_FIX = "save it as UTF-8 text, or name its encoding with --encoding"


def _encoding_of(path: Path) -> str:
    """UTF-8 if there is any doubt, so that reading stops at the first line that is not."""
    with path.open("rb") as file:
        found = chardet.detect(
            file.read(_EXAMINED_BYTES + 1),
            max_bytes=_EXAMINED_BYTES,
            include_encodings=(*_UNICODE, "cp1252", *_OTHERS),
            no_match_encoding="utf-8",
            compat_names=False,
        )["encoding"]
        file.seek(0)
        # Windows-1252 fits almost any bytes, and would garble those that are UTF-8.
        if found == "cp1252" and all(line.decode(errors="ignore").isascii() for line in file):
            logger.warning(f"{path} is not UTF-8; reading it as Windows-1252")
            return "cp1252"
    return str(found) if found in _UNICODE and found != "ascii" else "utf-8"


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
                raise InputError(
                    f"{self.path} is cut short or is not {self.encoding}; {_FIX}"
                ) from error

"""Lines of text, whatever the encoding and the line ends."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from . import InputError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1_000_000

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# As bytes read through surrogateescape: four in a row (another script), one that Windows-1252
# lacks, or one of its rare signs inside a word (where Mac and DOS code pages keep their accents).
_NOT_WESTERN = re.compile(
    "[\udca1-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]"
    "|[a-z][\udc82-\udc84\udc86-\udc8b\udc8e\udc9f\udca1\udcb3\udcb9\udcbf][a-z]"
)


def _raw_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(MAX_ROW_CHARACTERS + 2):
                number += 1
                if len(line.rstrip("\n")) > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number}: longer than the limit of "
                        f"{MAX_ROW_CHARACTERS:,} characters; split or shorten it"
                    )
                yield number, line
        except UnicodeError as error:
            raise InputError(f"{path} is cut short or is not {encoding}: {error}") from None


def _utf8_or_western(path: Path) -> str:
    first_undecoded, is_western = 0, True
    for number, line in _raw_lines(path, "utf-8"):
        if not line.isascii():
            if not first_undecoded and _UNDECODED.search(line):
                first_undecoded = number
            is_western &= not (_DECODED.search(line) or _NOT_WESTERN.search(line))
    if not first_undecoded:
        return "utf-8"
    if not is_western:
        raise InputError(
            f"{path}, line {first_undecoded}: not UTF-8, and the file does not look like "
            "Windows-1252 either; save it as UTF-8, or name its encoding with --encoding"
        )
    logger.warning(f"{path} is not UTF-8 (line {first_undecoded}); reading it as Windows-1252")
    return "cp1252"


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}, not text; export or unpack it as UTF-8 text")
    even_zeros, odd_zeros = start[0::2].count(0), start[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(start) / 20:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return _utf8_or_western(path)


class TextFile:
    """A file's lines, each ending in a plain newline except perhaps the last. Can be re-read."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_file():
            fault = "is not a regular file" if path.exists() else "does not exist"
            raise InputError(f"{path} {fault}; give the path of a text file")
        try:
            self.encoding = codecs.lookup(encoding).name if encoding else detect_encoding(path)
        except LookupError:
            raise InputError(f"unknown --encoding {encoding!r}; try utf-8 or cp1252") from None
        self.path = path

    def __iter__(self) -> Iterator[str]:
        for number, line in _raw_lines(self.path, self.encoding):
            if "\0" in line:
                raise InputError(
                    f"{self.path}, line {number}: holds a NUL character; remove it, or if the "
                    "file is UTF-16, say so with --encoding"
                )
            if not line.isascii() and _UNDECODED.search(line):
                raise InputError(
                    f"{self.path}, line {number}: not valid {self.encoding} text; "
                    "save the file as UTF-8, or name its encoding with --encoding"
                )
            # Files joined with `cat` have a byte-order mark in the middle too.
            yield line.lstrip("\ufeff")

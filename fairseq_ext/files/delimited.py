"""Splitting CSV and TSV into records, with a line number for each."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import InputError
from .text import MAX_ROW_CHARACTERS

Record = tuple[int, list[str]]


class _RowTooLong(csv.Error):
    pass


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(_reader([line], delimiter), [])
    except csv.Error:
        return line.rstrip("\n").split(delimiter)


class _Lines:
    """Remembers the lines of the current record, so that they can be read another way."""

    def __init__(self, lines: Iterator[str], number: int) -> None:
        self._lines = lines
        self._returned: deque[str] = deque()
        self._size = 0
        self.taken: list[str] = []
        self.number = number

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._lines))
        self._size += len(self.taken[-1])
        if self._size > MAX_ROW_CHARACTERS + 1:
            raise _RowTooLong
        return self.taken[-1]

    def finish_record(self, length: int) -> None:
        self._returned.extendleft(reversed(self.taken[length:]))
        self.number += length
        self.taken, self._size = [], 0


def _is_raw_tsv(taken: list[str], quoted: list[str] | None, width: int) -> bool:
    """TSV comes both with CSV's quoting and with none; this decides for one record."""
    if quoted is None or len(quoted) < width or any(quoted[width:]):
        return True
    if len(taken) > 1:
        # Two stray quotes can enclose rows that are each whole.
        return all(line.count("\t") >= width - 1 for line in taken if line.strip())
    # A writer adds quotes only for a reason. Without one, they belong to the text.
    return not any(mark in cell for cell in quoted for mark in '"\t,;')


def records(
    path: Path, lines: Iterator[str], number: int, delimiter: str, width: int, *, lenient: bool
) -> Iterator[Record]:
    """`lines` start at line `number`. With `lenient`, a quote may be just a character."""
    source = _Lines(lines, number)
    reader = _reader(source, delimiter)
    while True:
        number, cells, fault = source.number, None, ""
        try:
            cells = next(reader)
        except StopIteration:
            return
        except _RowTooLong:
            fault = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters, or has"
        except csv.Error:
            fault = "has"
        taken = source.taken
        if lenient and '"' in taken[0] and _is_raw_tsv(taken, cells, width):
            if width == 1 and cells is not None and len(taken) > 1:
                raise InputError(
                    f"{path}, line {number}: the quotes here and on line {number + len(taken) - 1} "
                    "may enclose one text or be part of several; save the file as CSV"
                )
            cells, taken = taken[0].rstrip("\n").split(delimiter), taken[:1]
        if cells is None:
            raise InputError(
                f"{path}, line {number}: the row that starts here {fault} a quote that is not "
                'closed properly; enclose the cell in quotes and write a quote inside it as ""'
            )
        source.finish_record(len(taken))
        yield number, cells

"""Splitting lines into records, and whether a TSV's quotes are CSV's or part of its texts."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ...files import InputError
from ...files.text import MAX_ROW_CHARACTERS, TextFile

Record = tuple[int, list[str], str]
"""The line that it starts on, its cells, and its text as written."""


DIALECT_FLAGS = "If the file has another delimiter or quote, give --delimiter or --quote-char"


def csv_rows(lines: Iterable[str], delimiter: str, quote: str, **how: Any) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # After a space that delimits, another is an empty cell.
    how.setdefault("skipinitialspace", delimiter != " ")
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, **how)


def last_cells(record: Record, count: int, delimiter: str, quote: str | None) -> str:
    """As one text, with the delimiters and the spaces between them."""
    _, cells, text = record
    if quote:
        cells = next(csv_rows(io.StringIO(text), delimiter, quote, skipinitialspace=False))
    return delimiter.join(cells[-count:]).rstrip(delimiter)


def records(file: TextFile, start: int, delimiter: str, quote: str | None) -> Iterator[Record]:
    """From line `start` on. A blank line has no cells."""
    lines = islice(file, start - 1, None)
    if quote is None:
        for number, line in enumerate(lines, start):
            yield number, line.rstrip("\n").split(delimiter) if line != "\n" else [], line
        return
    taken: list[str] = []
    source = (taken.append(line) or line for line in lines)  # type: ignore[func-returns-value]
    try:
        for cells in csv_rows(source, delimiter, quote, strict=True):
            yield start, cells, "".join(taken)
            start += len(taken)
            taken.clear()
    except csv.Error as error:
        long = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters, or "
        raise file.error(
            start,
            f"the row that starts here {long * ('limit' in str(error))}has a quote that is not "
            "closed properly; enclose the cell in quotes and write a quote inside it as "
            f"{2 * quote}. {DIALECT_FLAGS}",
        ) from None


def _enclosed(cells: list[str], text: str, delimiter: str) -> Iterator[bool]:
    """Whether each cell is in quotes in `text`, which they were read from."""
    place = 0
    for cell in cells:
        while delimiter != " " and text.startswith(" ", place):
            place += 1
        yield (enclosed := text.startswith('"', place))
        place += len(cell) + (cell.count('"') + 2 if enclosed else 0) + len(delimiter)


def is_quoted(file: TextFile, start: int, delimiter: str, widths: range, label: int | None) -> bool:
    """Whether a table, as a whole, follows CSV's rules. A row has one of `widths` cells."""

    def labels(cells: list[str]) -> set[str]:
        # A number is a likely label even if no other row has it.
        return (
            {cells[label]} if label is not None and re.search(r"[^-\d.]", cells[label]) else set()
        )

    if not any('"' in line for line in file):
        return False
    only_if_raw: set[str] = set()
    for _, cells, _ in records(file, start, delimiter, None):
        if cells and (len(cells) < widths.start or any(cells[widths.stop - 1 :])):
            return True
        only_if_raw |= labels(cells) if cells else set()
    first, count = 0, Counter[str]()
    try:
        for number, cells, text in records(file, start, delimiter, '"'):
            if 0 < len(cells) < widths.start:
                return False
            only_if_raw -= labels(cells) if cells else set()
            for cell, enclosed in zip(cells, _enclosed(cells, text, delimiter), strict=True):
                if '"' in cell and not enclosed:
                    return False  # no writer of CSV leaves a quote bare
                first = first or number * enclosed
                count["cells"] += 1
                count["enclosed"] += enclosed
                count["escaped"] += enclosed and (not cell or '"' in cell)
                count["unlike_excel"] += enclosed != ("," in cell)
    except InputError:
        return False
    # Some writers enclose every cell, and Excel those that have a comma.
    by_rule = count["enclosed"] > 1 and (
        count["enclosed"] == count["cells"] or not count["unlike_excel"]
    )
    if not first or count["escaped"] or only_if_raw or by_rule:
        return True
    raise file.error(
        first,
        "the quotes here may enclose a cell or be part of the text. Give --quoting csv if a "
        "spreadsheet or a CSV library wrote the file, or --quoting none if not",
    )

"""Finding a table's header and delimiter among its first lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...files.text import TextFile
from .columns import Columns
from .quoting import DIALECT_FLAGS, csv_rows

DELIMITERS = ("\t", ",", ";", "|")


class Header(NamedTuple):
    """One line, split at one delimiter."""

    line: int
    delimiter: str
    names: list[str]
    text: str
    filled: int
    """How many of the names are not empty."""

    @property
    def is_remark(self) -> bool:
        return self.filled <= (1 if self.text.startswith(("#", "sep=")) else 0)

    @property
    def like_prose(self) -> bool:
        return f"{self.delimiter} " in self.text


def splits(lines: Sequence[str], delimiter: str, quote: str) -> list[Header]:
    """Those that are not blank."""
    found = []
    for number, text in enumerate(lines, 1):
        for cells in csv_rows([text], delimiter, quote) if text.strip() else ():
            names = [cell.strip() for cell in cells]
            found.append(Header(number, delimiter, names, text, len(names) - names.count("")))
    return found


def find_header(file: TextFile, readings: list[list[Header]], columns: Columns) -> Header:
    """The first line that has the columns and cannot be a row of a table above it.

    `readings` are the `splits` at each delimiter.
    """
    fitting = []
    for lines in readings:
        for index, header in enumerate(lines):
            texts, label = columns.find(header.names)
            above = [row for row in lines[:index] if not row.is_remark]
            titled = all(row.filled < header.filled for row in above)
            only_names = header.filled == len(texts) + (label is not None)
            apart = header.filled > 1 or (above and above[-1].line < header.line - 1)
            if texts and (titled or (only_names and apart)):
                # A title may be just a column's name, with the real header below it.
                below = [len(row.names) for row in lines[index + 1 : index + 2]]
                sure = label is not None and not header.like_prose and below == [len(header.names)]
                lacks_label = columns.label_required and label is None
                fitting.append(
                    (lacks_label, not (sure and titled), header.line, -header.filled, header)
                )
    if not fitting:
        first = max((lines[0] for lines in readings), key=lambda header: header.filled)
        hint = "If the file has no header, give --no-header, and the columns as numbers"
        raise file.error(first.line, f"{columns.problem(first.names)}. {hint}. {DIALECT_FLAGS}")
    return min(fitting)[-1]


def is_table(file: TextFile, readings: list[list[Header]], columns: Columns) -> bool:
    """For a file whose name does not say. If not, each line is a text."""
    for lines in readings:
        for index, header in enumerate(lines):
            texts, label = columns.find(header.names)
            tabs = header.delimiter == "\t"
            if not texts or header.filled < 2 or (index and (label is None or not tabs)):
                continue
            if tabs or columns.label_required:
                return True
            like_prose = header.like_prose and label is None
            even = {len(row.names) for row in lines[1:3]} == {len(header.names)}
            if like_prose == even:
                raise file.error(
                    header.line, "this may be a header or a text; give --input-format csv or text"
                )
            return even
    return False


def _is_even(lines: list[Header]) -> bool:
    """Whether all have the same two or more cells, with their quotes as CSV's or as text."""
    quoted = {len(row.names) for row in lines}
    raw = {row.text.count(row.delimiter) + 1 for row in lines}
    return any(len(widths) == 1 and min(widths) > 1 for widths in (quoted, raw))


def numbered_header(file: TextFile, readings: list[list[Header]], format: str | None) -> Header:
    """For --no-header: the columns' numbers, as if on a line before the first."""
    # Where --delimiter is given, that is the only reading.
    tabs, commas = readings[0][0], readings[:2][-1][0]
    even = [lines[0] for lines in readings if _is_even(lines[:3])]
    if len(even) > 1:
        even = [lines[0] for lines in readings if _is_even(lines)] or even
    if format == "tsv" or tabs in even:
        even = [tabs]
    if len(even) > 1:
        both = " or ".join(repr(row.delimiter) for row in even)
        raise file.error(tabs.line, f"the delimiter may be {both}; give --delimiter")
    first = even[0] if even else commas
    (lines,) = (lines for lines in readings if lines[0] is first)
    # A quote that is never closed has hidden the delimiters after it.
    is_raw = _is_even(lines[:3]) and len({len(row.names) for row in lines[:3]}) > 1
    width = first.text.count(first.delimiter) + 1 if is_raw else len(first.names)
    return Header(0, first.delimiter, [str(n + 1) for n in range(width)], "", width)

"""The one reader of texts and labels: CSV, TSV, JSON Lines and plain text.

How to read a file is decided once, when it is opened. Its rows are then streamed.
"""

from __future__ import annotations

import json
import logging
import math
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...files import InputError
from ...files.text import TextFile
from .columns import Columns
from .header import DELIMITERS, Header, find_header, is_table, numbered_header, splits
from .quoting import DIALECT_FLAGS, is_quoted, last_cells, records

logger = logging.getLogger(__name__)

FORMATS = ("csv", "tsv", "jsonl", "text")
_SUFFIXES = {"csv": "csv", "tsv": "tsv", "tab": "tsv"} | dict.fromkeys(
    ("jsonl", "ndjson", "json"), "jsonl"
)
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30


class Reading(NamedTuple):
    """What the user has said about a file. None leaves it to be found out."""

    encoding: str | None = None
    input_format: str | None = None
    no_header: bool = False
    quoting: str | None = None
    delimiter: str | None = None
    quote_char: str | None = None


class Row(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str | None


def _clean(cell: str) -> str:
    plain = cell.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", plain).strip()


def _one_column(texts: Iterable[tuple[int, str | None]]) -> Iterator[Row]:
    """A blank line, None, is an empty text unless it ends the file: later rows keep their place."""
    blanks = 0
    for line, text in texts:
        if text is not None:
            yield from (Row(blank, ("",), None) for blank in range(line - blanks, line))
            yield Row(line, (_clean(text),), None)
        blanks = blanks + 1 if text is None else 0


def _check_dialect(delimiter: str | None, quote: str | None, quoting: str | None) -> None:
    for flag, value in (("--delimiter", delimiter), ("--quote-char", quote)):
        if value is not None and (len(value) != 1 or value in "\r\n\0"):
            raise InputError(f"{flag} must be one character, and no line break, got {value!r}")
    if (quote or '"') in (delimiter, " "):
        raise InputError("--quote-char must be neither the --delimiter nor a space")
    if quote and quoting == "none":
        raise InputError("--quote-char and --quoting none contradict each other; give one")


class Table:
    """Iterating gives the rows, and may be done again. Cells stay text."""

    def __init__(self, path: Path, columns: Columns, reading: Reading | None = None) -> None:
        encoding, format, no_header, quoting, delimiter, quote = reading or Reading()
        for flag, value, choices in (
            ("--input-format", format, FORMATS),
            ("--quoting", quoting, ("csv", "none")),
        ):
            if value not in (None, *choices):
                raise InputError(f"{flag} must be one of {', '.join(choices)}, got {value!r}")
        delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
        _check_dialect(delimiter, quote, quoting)
        quoting = "csv" if quote else quoting
        delimiters = (delimiter,) if delimiter else tuple(x for x in DELIMITERS if x != quote)
        self.path, self._columns, self._file = path, columns, TextFile(path, encoding)
        self.error = self._file.error
        self.text_names: tuple[str, ...] = ()
        self.label_name: str | None = None
        start = list(islice(self._file, _HEADER_SEARCH_LINES))
        readings = [splits(start, one, quote or '"') for one in delimiters]
        format = format or _SUFFIXES.get(path.suffix.lower()[1:]) or (delimiter and "csv")
        if format is None and "".join(start).lstrip().startswith('{"'):
            format = "jsonl"
        elif format is None and not (no_header and columns.numbered):
            format = "csv" if is_table(self._file, readings, columns) else "text"
        self._rows = {"jsonl": self._json_rows, "text": self._lines}.get(format or "", self._cells)
        if format == "text" and columns.label_required:
            raise InputError(
                f"{path} was read as plain text, which has no labels; give a table whose header "
                f"names its columns, with --text-column and --{columns.label_kind}-column if need "
                "be, or with --no-header"
            )
        if format not in ("jsonl", "text"):
            if not readings[0]:
                raise InputError(f"{path} is empty")
            header = (
                numbered_header(self._file, readings, format)
                if no_header
                else find_header(self._file, readings, columns)
            )
            lines = readings[delimiters.index(header.delimiter)]
            self._decide_dialect(header, lines, quoting, quote or '"')

    def __iter__(self) -> Iterator[Row]:
        return self._rows()

    def number_in(self, row: Row) -> float:
        try:
            if math.isfinite(value := float(row.label or "")):
                return value
        except ValueError:
            pass
        raise self.error(
            row.line,
            f"a regression label must be a finite number with a decimal point, got {row.label!r}",
        )

    def _adopt(self, names: list[str], line: int) -> tuple[list[int], int | None]:
        if problem := self._columns.problem(names):
            raise self.error(line, problem)
        texts, label = self._columns.find(names)
        self.text_names = self.text_names or tuple(names[index] for index in texts)
        self.label_name = self.label_name or (None if label is None else names[label])
        return texts, label

    def _decide_dialect(
        self, header: Header, lines: list[Header], quoting: str | None, quote: str
    ) -> None:
        self._header, self._warned = header, False
        self._texts, self._label = self._adopt(header.names, max(header.line, 1))
        single, needed = len(header.names) == 1, max(*self._texts, self._label or 0) + 1
        self._delimiter = _NO_DELIMITER if single else header.delimiter
        # A spare empty cell may mean that a comma has shifted the row, unless all rows have one.
        counts = [len(row.names) for row in lines if row.line > header.line]
        usual = min(counts) if len(counts) > 1 else 0
        self._most = math.inf if needed == len(header.names) else max(len(header.names), usual)
        self._widths = range(needed if header.line else len(header.names), len(header.names) + 1)
        tsv = self.path.suffix.lower() != ".csv" if single else header.delimiter == "\t"
        if quoting is None and tsv and '"' not in header.text:
            label = self._label if self._columns.label_kind == "label" else None
            quoted = is_quoted(self._file, header.line + 1, self._delimiter, self._widths, label)
        else:
            quoted = quoting != "none"
        self._quote = quote if quoted else None

    def _lines(self) -> Iterator[Row]:
        return _one_column((n, x if x.strip() else None) for n, x in enumerate(self._file, 1))

    def _cells(self) -> Iterator[Row]:
        names, delimiter = self._header.names, self._delimiter
        found = records(self._file, self._header.line + 1, delimiter, self._quote)
        if delimiter == _NO_DELIMITER:
            yield from _one_column((line, " ".join(x) if x else None) for line, x, _ in found)
            return
        named = max(index for index, name in enumerate(names) if name) + 1
        for record in found:
            line, raw, _ = record
            cells = [_clean(cell) for cell in raw]
            # Files joined with `cat` repeat the header.
            if not any(cells) or (cells == names and self._header.line):
                continue
            if not self._widths.start <= len(cells) <= self._most or any(cells[len(names) :]):
                ruler = f"header on line {self._header.line}" if self._header.line else "first row"
                raise self.error(
                    line,
                    f"{len(cells)} cells, but the {ruler} has {named}; a cell that holds "
                    f"{delimiter!r} or a line break must be in quotes. {DIALECT_FLAGS}",
                )
            if any(cells[named:]):
                self._report_spill(line, into_text := named - 1 in self._texts)
                if into_text:
                    text = last_cells(record, len(raw) - named + 1, delimiter, self._quote)
                    cells[named - 1] = _clean(text)
            label = None if self._label is None else cells[self._label] or None
            yield Row(line, tuple(cells[index] for index in self._texts), label)

    def _report_spill(self, line: int, into_text: bool) -> None:
        if not self._warned:
            self._warned = True
            fate = "are taken for the rest of the text before them" if into_text else "are not used"
            logger.warning(
                f"{self.path}, line {line}: cells under columns with no name {fate}, here and "
                "maybe further on. If they are columns of their own, give them names"
            )

    def _json_rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._file, 1):
            if not line.strip():
                continue
            try:
                # Numbers keep their spelling: the label 1.10 is not 1.1.
                record = json.loads(line, parse_int=str, parse_float=str)
            except (ValueError, RecursionError) as error:
                record = error
            if not isinstance(record, dict):
                detail = f" ({record.msg})" if isinstance(record, json.JSONDecodeError) else ""
                example = 'write one object per line, as in {"text": "..."}'
                raise self.error(number, f"not a JSON object{detail}; {example}")
            names = list(record)
            texts, label = self._adopt(names, number)
            used = [names[index] for index in (*texts, label) if index is not None]
            has_label = label is not None
            earlier = [*self.text_names, *[self.label_name or ""] * has_label]
            if not Columns.same(used, earlier):
                raise self.error(
                    number,
                    f"has {' and '.join(used)} where earlier rows have {' and '.join(earlier)}; "
                    "give all rows the same keys, or choose with --text-column and --label-column",
                )
            cells = [self._json_text(number, name, record[name]) for name in used]
            yield Row(number, tuple(cells[: len(texts)]), cells[-1] or None if has_label else None)

    def _json_text(self, line: int, name: str, value: Any) -> str:
        if isinstance(value, list | dict):
            raise self.error(line, f"{name!r} must be one text, not a list or object")
        if isinstance(value, bool):
            return str(value).lower()
        # null, and the NaN that pandas writes, are empty. Half a surrogate pair is not text.
        return _clean(value.encode(errors="replace").decode()) if isinstance(value, str) else ""

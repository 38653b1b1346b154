"""The one reader of texts and labels: CSV, TSV, JSON Lines and plain text.

How to read a file is decided once, when it is opened. Its rows are then streamed.

- Cells are trimmed and normalised to NFC, and a no-break space becomes a space.
- A repeated header may reorder the columns for the rows below it. One with others is refused.
- A row may lack its last, unused cells, unless the next line could be the rest of it.
- A row with too many cells is refused, unless it is plainly a last text split at its commas.
"""

from __future__ import annotations

import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...files import InputError
from ...files.text import TextFile
from .columns import Columns
from .header import DELIMITERS, Header, find_header, is_table, numbered_header, splits
from .quoting import DIALECT_FLAGS, Record, is_quoted, last_cells, records

logger = logging.getLogger(__name__)

FORMATS = ("csv", "tsv", "jsonl", "text")
_SUFFIXES = {"csv": "csv", "tsv": "tsv", "tab": "tsv"} | dict.fromkeys(
    ("jsonl", "ndjson", "json"), "jsonl"
)
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30
_DASHES = re.compile(r"[:+]?-[-+]*:?")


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
    rows = ((line, None if x is None else Row(line, (_clean(x),), None)) for line, x in texts)
    return _in_their_places(rows, 1)


def _in_their_places(rows: Iterable[tuple[int, Row | None]], texts: int) -> Iterator[Row]:
    """A blank, None, is an empty row unless it ends the file, so later rows keep their place."""
    blanks = 0
    for line, row in rows:
        if row is not None:
            yield from (Row(blank, ("",) * texts, None) for blank in range(line - blanks, line))
            yield row
        blanks = blanks + 1 if row is None else 0


def _check_dialect(delimiter: str | None, quote: str | None, quoting: str | None) -> None:
    for flag, value in (("--delimiter", delimiter), ("--quote-char", quote)):
        if value is not None and (len(value) != 1 or value in "\r\n\0"):
            raise InputError(f"{flag} must be one character, and no line break, got {value!r}")
    if (quote or '"') in (delimiter, " "):
        raise InputError("--quote-char must be neither the --delimiter nor a space")
    if quote and quoting == "none":
        raise InputError("--quote-char and --quoting none contradict each other; give one")


class Table:
    """Iterating gives the rows, and may be done again. Cells stay text.

    With `every_row` the empty ones stay, for results that must line up with the sheet.
    """

    def __init__(
        self,
        path: Path,
        columns: Columns,
        reading: Reading | None = None,
        *,
        every_row: bool = False,
    ) -> None:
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
        self.error, self._every_row = self._file.error, every_row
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

    def require_texts(self) -> None:
        """Refuse a text column that is empty throughout."""
        empty = None
        for row in self:
            places = range(len(row.texts)) if empty is None else empty
            if not (empty := [place for place in places if not row.texts[place]]):
                return
        if empty:
            raise InputError(
                f"the column {self.text_names[empty[0]]!r} of {self.path} is empty in every row; "
                "fill it in, or name another with --text-column"
            )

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
        self._header = header
        self._texts, self._label = self._adopt(header.names, max(header.line, 1))
        single, needed = len(header.names) == 1, max(*self._texts, self._label or 0) + 1
        self._delimiter = _NO_DELIMITER if single else header.delimiter
        # A spare empty cell may mean that a comma has shifted the row, unless all rows have one.
        counts = [len(row.names) for row in lines if row.line > header.line]
        usual = min(counts) if len(counts) > 1 else 0
        self._most = math.inf if needed == len(header.names) else max(len(header.names), usual)
        self._widths = range(needed if header.line else len(header.names), len(header.names) + 1)
        tsv = self.path.suffix.lower() != ".csv" if single else header.delimiter == "\t"
        # LJSpeech's table has bars, and like a TSV it leaves its quotes as they are.
        if quoting is None and (tsv or self._delimiter == "|") and '"' not in header.text:
            label = self._label if self._columns.label_kind == "label" else None
            quoted = is_quoted(self._file, header.line + 1, self._delimiter, self._widths, label)
        else:
            quoted = quoting != "none"
        self._quote = quote if quoted else None
        self._named = max(index for index, name in enumerate(header.names) if name) + 1
        self._spills = self._text_spills()
        self._widest = min(max(counts, default=0), len(header.names))

    def _records(self) -> Iterator[Record]:
        return records(self._file, self._header.line + 1, self._delimiter, self._quote)

    def _text_spills(self) -> bool:
        """Whether the nameless columns after the text hold the rest of it, split at its commas.

        A space after the comma shows that. A column of its own does not start with one.
        """
        header, named = self._header, self._named
        if self._texts != [named - 1] or named == len(header.names) or header.like_prose:
            return False
        for record in self._records():
            line, cells, _ = record
            if any(cells[named:]):
                rest = last_cells(record, len(cells) - named, self._delimiter, self._quote)
                if self._delimiter in ",;" and rest.startswith(" ") and rest.strip():
                    logger.warning(
                        f"{self.path}, line {line}: the text goes on under columns with no name, "
                        "so their cells are joined to it in every row"
                    )
                    return True
        return False

    def _lines(self) -> Iterator[Row]:
        return _one_column((n, x if x.strip() else None) for n, x in enumerate(self._file, 1))

    def _cells(self) -> Iterator[Row]:
        if self._delimiter == _NO_DELIMITER:
            return _one_column((n, " ".join(x) if x else None) for n, x, _ in self._records())
        if self._every_row:
            return _in_their_places(self._rows_and_blanks(), len(self._texts))
        return (row for _, row in self._rows_and_blanks() if row)

    def _is_underline(self, cells: list[str]) -> bool:
        """As Markdown and database shells draw one. Without bars, a lone dash may be a value."""
        filled = list(filter(None, cells))
        is_long = self._delimiter == "|" or all("--" in cell for cell in filled)
        return bool(filled) and is_long and all(map(_DASHES.fullmatch, filled))

    def _places_if_header(self, line: int, cells: list[str]) -> list[int] | None:
        """Where the first header's columns are from this line on. None for a row."""
        if not (self._header.line and self._columns.names_a_text(cells)):
            return None
        places = Columns.places(self._header.names, cells)
        if places and (places == sorted(places) or not self._spills):
            return places
        texts, label = self._columns.find(cells)
        if places or (texts and label is not None and self._label is not None):
            raise self.error(
                line,
                f"this seems to be a header with other columns than that on line "
                f"{self._header.line}; give all parts of the table the same columns, or if it is "
                "a row, remove it",
            )
        return None

    def _rows_and_blanks(self) -> Iterator[tuple[int, Row | None]]:
        names, named, widest = self._header.names, self._named, self._widest
        ruler = f"header on line {self._header.line}" if self._header.line else "first row"
        fix = f"a cell that holds {self._delimiter!r} or a line break must be in quotes"
        label = self._label if self._columns.label_kind == "label" else None
        short: Record | None = None
        header_line, order = self._header.line, list(range(len(names)))
        for record in self._records():
            line, raw, _ = record
            cells = [cell and _clean(cell) for cell in raw]
            if header_line and line == header_line + 1 and self._is_underline(cells):
                continue
            # Files joined with `cat` repeat the header.
            if places := self._places_if_header(line, cells):
                header_line, order = line, places
            if places or not any(cells):
                yield line, None
                continue
            if order != sorted(order):
                if len(cells) != len(order):
                    problem = f"the header on line {header_line} has {len(order)}"
                    raise self.error(line, f"{len(cells)} cells, but {problem}; {fix}")
                cells = [cells[place] for place in order]
            # Editors drop a row's empty last cells, so a short row is a fault only if the next
            # one fits into what it lacks. A label holds no line break.
            if short and len(short[1]) + len(cells) - 1 <= widest:
                raise self.error(
                    short[0],
                    f"{len(short[1])} cells, but the {ruler} has {named}, and line {line} may be "
                    f"the rest of this row; {fix}. If they are two rows, give each all its cells",
                )
            short = record if len(cells) < widest and len(cells) - 1 != label else None
            widest = max(widest, min(len(cells), len(names)))
            if not self._widths.start <= len(cells) <= self._most or any(cells[len(names) :]):
                problem = f"{len(cells)} cells, but the {ruler} has {named}"
                raise self.error(line, f"{problem}; {fix}. {DIALECT_FLAGS}")
            if spare := next(filter(None, cells[named:]), None):
                if not self._spills:
                    raise self.error(
                        line,
                        f"{spare[:40]!r} is under a column with no name; {fix}. If the column is "
                        "one of its own, give it a name",
                    )
                text = last_cells(record, len(raw) - named + 1, self._delimiter, self._quote)
                cells[named - 1] = _clean(text)
            texts = tuple(cells[index] for index in self._texts)
            yield (
                line,
                Row(line, texts, None if self._label is None else cells[self._label] or None),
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

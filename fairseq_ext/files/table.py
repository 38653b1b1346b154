"""The one reader of texts and labels: CSV, TSV, JSON Lines and plain text. It streams."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from . import InputError
from .columns import Columns
from .delimited import records, split_line
from .text import TextFile

FORMATS = ("csv", "tsv", "jsonl", "text")
_SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30


class Row(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str | None


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _clean(cell: str) -> str:
    plain = cell.replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", plain).strip()


def _without_trailing_blanks(rows: Iterable[tuple[Row, bool]]) -> Iterator[Row]:
    """With one column, a blank line is an empty text: dropping it would shift the later rows."""
    first_blank, blanks = 0, 0
    for row, is_blank in rows:
        if is_blank:
            first_blank, blanks = first_blank if blanks else row.line, blanks + 1
            continue
        yield from (Row(first_blank + offset, ("",), None) for offset in range(blanks))
        blanks = 0
        yield row


class Table:
    """Iterating gives the rows, and may be done again. Cells stay text."""

    def __init__(
        self, path: Path, columns: Columns, encoding: str | None = None, format: str | None = None
    ) -> None:
        if format is not None and format not in FORMATS:
            raise InputError(f"--input-format must be one of {', '.join(FORMATS)}, got {format!r}")
        self.path, self._columns, self._file = path, columns, TextFile(path, encoding)
        self.text_names: tuple[str, ...] = ()
        self.label_name: str | None = None
        start = [
            (number, line)
            for number, line in enumerate(islice(self._file, _HEADER_SEARCH_LINES), 1)
            if line.strip()
        ]
        format = format or _SUFFIXES.get(path.suffix.lower()) or self._sniff(start)
        self._is_json = format == "jsonl"
        self._header = self._find_header(start) if format in ("csv", "tsv") else None
        if format == "text" and columns.label_required:
            raise InputError(
                f"{path} was read as plain text, which has no labels; give a table whose header "
                "names a text and a label column, with --text-column and --label-column if need be"
            )

    def __iter__(self) -> Iterator[Row]:
        if self._is_json:
            return self._json_rows()
        if self._header is not None:
            return _without_trailing_blanks(self._delimited_rows(self._header))
        return _without_trailing_blanks(
            (Row(number, (_clean(line),), None), not line.strip())
            for number, line in enumerate(self._file, 1)
        )

    def _sniff(self, start: list[tuple[int, str]]) -> str:
        if start and start[0][1].lstrip().startswith('{"'):
            return "jsonl"
        for header in self._candidates(start):
            # Past the first line, a comma or semicolon is more likely to be prose.
            plausible = header.delimiter == "\t" or header.line == start[0][0]
            if plausible and len(header.names) > 1 and self._columns.find(header.names)[0]:
                return "csv"
        return "text"

    @staticmethod
    def _candidates(start: list[tuple[int, str]]) -> Iterator[_Header]:
        for number, line in start:
            for delimiter in _DELIMITERS:
                yield _Header(number, delimiter, [_clean(c) for c in split_line(line, delimiter)])

    def _find_header(self, start: list[tuple[int, str]]) -> _Header:
        def recognised(header: _Header) -> int:
            texts, label = self._columns.find(header.names)
            return len(texts) + (label is not None) if texts else 0

        candidates = list(self._candidates(start))
        if not candidates:
            raise InputError(f"{self.path} is empty; it needs a header row")
        # Title rows come before the header, and one of them could hold a column's name.
        header = max(candidates, key=lambda h: (recognised(h), len(h.names) > 1, -h.line))
        if not recognised(header):
            header = max(candidates[: len(_DELIMITERS)], key=lambda h: len(h.names))
        self._adopt(header.names, header.line)
        return header

    def _adopt(self, names: list[str], line: int) -> tuple[list[int], int | None]:
        if problem := self._columns.problem(names):
            raise InputError(f"{self.path}, line {line}: {problem}")
        texts, label = self._columns.find(names)
        if not self.text_names:
            self.text_names = tuple(names[index] for index in texts)
            self.label_name = None if label is None else names[label]
        return texts, label

    def _delimited_rows(self, header: _Header) -> Iterator[tuple[Row, bool]]:
        texts, label = self._columns.find(header.names)
        width = max(index for index, name in enumerate(header.names) if name) + 1
        needed, single = max(*texts, label or 0) + 1, len(header.names) == 1
        lines = islice(self._file, header.line - 1, None)
        is_tsv = self.path.suffix.lower() != ".csv" if single else header.delimiter == "\t"
        # A quoted header shows that the writer quotes everything.
        lenient = '"' not in next(lines) and is_tsv
        delimiter = _NO_DELIMITER if single else header.delimiter
        for line, raw in records(
            self.path, lines, header.line + 1, delimiter, width, lenient=lenient
        ):
            cells = [_clean(cell) for cell in raw]
            if single:
                yield Row(line, (" ".join(cells),), None), not raw
            elif any(cells) and cells != header.names:
                if len(cells) < needed or any(cells[len(header.names) :]):
                    raise InputError(
                        f"{self.path}, line {line}: {len(cells)} cells, but the header on line "
                        f"{header.line} has {width}; a cell that holds {delimiter!r} or a line "
                        "break must be in quotes"
                    )
                own_label = None if label is None else cells[label] or None
                yield Row(line, tuple(cells[index] for index in texts), own_label), False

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
                raise InputError(
                    f"{self.path}, line {number}: not a JSON object{detail}; "
                    'write one object per line, as in {"text": "..."}'
                )
            texts, label = self._adopt(list(record), number)
            if len(texts) != len(self.text_names):
                raise InputError(
                    f"{self.path}, line {number}: {len(texts)} texts, but earlier rows have "
                    f"{len(self.text_names)} ({', '.join(self.text_names)})"
                )
            fields = list(record.items())
            yield Row(
                number,
                tuple(self._json_text(number, *fields[index]) for index in texts),
                None if label is None else self._json_text(number, *fields[label]) or None,
            )

    def _json_text(self, line: int, name: str, value: Any) -> str:
        if isinstance(value, list | dict):
            raise InputError(
                f"{self.path}, line {line}: {name!r} must be one text, not a list or object"
            )
        if isinstance(value, bool):
            return str(value).lower()
        # null, and the NaN that pandas writes, are empty. Half a surrogate pair is not text.
        return _clean(value.encode(errors="replace").decode()) if isinstance(value, str) else ""

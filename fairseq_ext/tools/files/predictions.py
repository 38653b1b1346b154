"""A table of results, in the format that its suffix names.

In CSV and TSV, a text that a spreadsheet would run as a formula gets a leading apostrophe.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...files import InputError
from .atomic import atomic_file

Cell = str | Sequence[float]

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_BREAKS_A_ROW = re.compile("[\x00-\x1f\x85\u2028\u2029]")
# A spreadsheet splits a CSV at the comma or at the semicolon, depending on its language.
_NEEDS_QUOTES = re.compile('[,;"\x00-\x1f\x85\u2028\u2029]')
_NOT_WRITTEN = (
    *(".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather", ".pkl", ".npy", ".xml", ".html"),
    *(".srt", ".vtt", ".gz", ".bz2", ".xz", ".zst", ".zip"),
)


def _inert(text: str) -> str:
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace('"', '""'))


def _tsv_text(text: str) -> str:
    text = _BREAKS_A_ROW.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return _quoted(text) if text.startswith('"') else _inert(text)


def _csv_text(text: str) -> str:
    return _quoted(_inert(text)) if _NEEDS_QUOTES.search(text) else _inert(text)


def _texts(cells: Mapping[str, Cell], escape: Callable[[str], str]) -> Iterator[str]:
    for cell in cells.values():
        yield escape(cell) if isinstance(cell, str) else " ".join(f"{x:.8g}" for x in cell)


def tsv_line(cells: Mapping[str, Cell]) -> str:
    return "\t".join(_texts(cells, _tsv_text))


def csv_line(cells: Mapping[str, Cell]) -> str:
    return ",".join(_texts(cells, _csv_text))


def json_line(cells: Mapping[str, Cell]) -> str:
    record: dict[str, object] = {}
    for name, cell in cells.items():
        if isinstance(cell, str):
            record[name] = cell
        else:
            numbers = [float(f"{x:.8g}") if math.isfinite(x) else None for x in cell]
            record[name] = numbers[0] if name == "label" and len(numbers) == 1 else numbers
    line = json.dumps(record, ensure_ascii=False)
    return _BREAKS_A_ROW.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


_LINES = {".csv": csv_line, ".json": json_line, ".jsonl": json_line, ".ndjson": json_line}


def check_format(path: Path) -> None:
    if path.suffix.lower() in _NOT_WRITTEN:
        raise InputError(
            f"cannot write {path} as {path.suffix}; end its name in .tsv, .csv, .jsonl or .json"
        )


@contextmanager
def table_writer(
    path: Path, names: Sequence[str]
) -> Iterator[Callable[[Mapping[str, Cell]], None]]:
    """Yields what writes one row. A suffix that names no format gets TSV."""
    check_format(path)
    line, is_array = _LINES.get(path.suffix.lower(), tsv_line), path.suffix.lower() == ".json"
    # A file's name, in a cell, need not be text in any encoding.
    with (
        atomic_file(path) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file,
    ):
        separator = ""

        def write(cells: Mapping[str, Cell]) -> None:
            nonlocal separator
            file.write(f"{separator}\n{line(cells)}" if is_array else f"{line(cells)}\n")
            separator = ","

        if is_array:
            file.write("[")
        elif line is not json_line:
            write({name: name for name in names})
        yield write
        if is_array:
            file.write("\n]\n")

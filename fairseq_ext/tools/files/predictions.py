"""One line of predictions, as TSV or JSON Lines."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence

Cell = str | Sequence[float]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_BREAKS_A_ROW = re.compile("[\x00-\x1f\x85\u2028\u2029]")


def _tsv_text(text: str) -> str:
    text = _BREAKS_A_ROW.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text):
        return f"'{text}"  # a spreadsheet would run it as a formula
    return '"{}"'.format(text.replace('"', '""')) if text.startswith('"') else text


def tsv_line(cells: Mapping[str, Cell]) -> str:
    return "\t".join(
        _tsv_text(cell) if isinstance(cell, str) else " ".join(f"{number:.8g}" for number in cell)
        for cell in cells.values()
    )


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

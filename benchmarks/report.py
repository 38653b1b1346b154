"""Tables of results, and their place in docs/benchmarks.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.harness import Result
from fairseq_ext.tools.files.atomic import atomic_file

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
OURS = "fairseq-ext"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def ratio_table(runs: Sequence[Mapping[str, Result]], unit: str = "Seconds") -> str:
    """Each contender beside ours. A second run is one with freed memory kept.

    Bare products write into buffers, so they show no memory.
    """
    factor, rows = {"Seconds": 1, "Milliseconds": 1000}[unit], []
    for name, (_, megabytes) in runs[0].items():
        memory = [f"{megabytes:,.0f}", f"{max(megabytes, 1) / max(runs[0][OURS].megabytes, 1):.1f}"]
        rows.append([name, *(["", ""] if name.startswith("bare") else memory)])
        for results in runs:
            seconds = results[name].seconds
            time = float(f"{seconds * factor:.3g}")
            rows[-1] += [f"{time:g}", f"{seconds / results[OURS].seconds:.2f}"]
    header = ["Contender", "Extra MB", "× ours", unit, "× ours", f"{unit}, kept", "× ours"]
    return table(header[: len(rows[0])], rows)


def _section(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def publish(name: str, text: str) -> None:
    page, found = _section(name).subn(lambda _: text + "\n", PAGE.read_text(encoding="utf-8"), 1)
    if not found:
        raise SystemExit(f"{PAGE} has no place for {name}; add <!-- {name} --> and <!-- end -->")
    with atomic_file(PAGE) as draft:
        draft.write_text(page, encoding="utf-8")


def published_rows(name: str) -> list[list[str]]:
    lines = _section(name).findall(PAGE.read_text(encoding="utf-8"))[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]

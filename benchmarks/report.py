"""Tables of results, and their place in docs/benchmarks.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.harness import Result
from fairseq_ext.files.atomic import atomic_file

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
OURS = "fairseq-ext"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def ratio_table(results: Mapping[str, Result], unit: str = "Seconds") -> str:
    """Each contender beside ours. Bare products write into buffers, so they show no memory."""
    ours, factor = results[OURS], {"Seconds": 1, "Milliseconds": 1000}[unit]
    rows = []
    for name, (seconds, megabytes) in results.items():
        time = float(f"{seconds * factor:.3g}")
        memory = [f"{megabytes:,.0f}", f"{megabytes / max(ours.megabytes, 1):.1f}"]
        rows.append(
            [name, f"{time:g}", f"{seconds / ours.seconds:.2f}"]
            + (["", ""] if name.startswith("bare") else memory)
        )
    return table(["Contender", unit, "× ours", "Extra MB", "× ours"], rows)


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

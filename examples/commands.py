"""Running fairseq's stock commands, and reading their JSON logs."""

from __future__ import annotations

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fairseq_ext

USER_DIR = Path(fairseq_ext.__file__).parent
Record = dict[str, Any]
# fairseq's own log format, or Hydra's.
_JSON_LINE = re.compile(r'(?:\| (\w+) \||\[(\w+)\]\[INFO\] -) (\{".*\})$')


def _record(line: str) -> Record | None:
    match = _JSON_LINE.search(line)
    if match is None:
        return None
    tag, record = match[1] or match[2], {}
    for key, value in json.loads(match[3]).items():
        try:
            record[key.removeprefix(f"{tag}_")] = float(value)
        except (TypeError, ValueError):
            record[key.removeprefix(f"{tag}_")] = value
    return {"tag": tag, **record}


def read_records(log: str, tag: str) -> list[Record]:
    """The lines of a `--log-format json` log that have `tag`: train_inner, train or valid."""
    return [record for record in map(_record, log.splitlines()) if record and record["tag"] == tag]


def arguments(*parts: object) -> list[str]:
    """Strings are split as a shell would; paths and numbers stay whole."""
    return [
        w for part in parts for w in (shlex.split(part) if isinstance(part, str) else [str(part)])
    ]


def run(
    program: str, *parts: object, log: Path, on_record: Callable[[Record], None] | None = None
) -> str:
    """Run a program of this environment. Its output goes to `log`, and is returned."""
    words = arguments(*parts)
    print(f"$ {shlex.join([program, *words])}", flush=True)
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [str(Path(sys.executable).with_name(program)), *words]
    with (
        log.open("w", encoding="utf-8") as file,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        ) as process,
    ):
        for line in process.stdout or ():
            print(line, end="", file=file, flush=True)
            if on_record and (record := _record(line)):
                on_record(record)
    output = log.read_text(encoding="utf-8")
    if process.returncode:
        ending = "\n".join(line[:300] for line in output.splitlines()[-12:])
        raise SystemExit(f"{ending}\n{program} failed; its whole output is in {log}")
    return output


def show_progress(*keys: str) -> Callable[[Record], None]:
    def show(record: Record) -> None:
        if record["tag"] in ("train_inner", "valid") and "num_updates" in record:
            values = "  ".join(f"{k} {record[k]:g}" for k in keys if record.get(k) is not None)
            kind = "valid" if record["tag"] == "valid" else "train"
            print(f"  {kind}  update {record['num_updates']:5.0f}  {values}", flush=True)

    return show

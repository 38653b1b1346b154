"""What the start-up hook adds to every Python process."""

from __future__ import annotations

import re
import subprocess
import sys
from statistics import median

from benchmarks.report import table


def _hook_microseconds() -> int:
    command = [sys.executable, "-X", "importtime", "-c", "pass"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.findall(r"(\d+) \| +_fairseq_ext_hook", report)[0])


def hook() -> str:
    milliseconds = median(_hook_microseconds() for _ in range(21)) / 1000
    return table(
        ["Part of `python -c pass`", "Milliseconds"],
        [["importing the hook", f"{milliseconds:.2f}"]],
    )

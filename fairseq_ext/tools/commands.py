"""The commands that `prepare` and `import-hf` print."""

import os
from pathlib import Path

from ..compat.presets import PACKAGE
from ..files import InputError

USER_DIR = ("--user-dir", PACKAGE)
NEXT_LINE = " \\\n    "


def check_data_folder(output: Path) -> None:
    """Refuse a folder whose whole path would not reach fairseq as it is."""
    path = str(output.resolve())
    faults = {
        f"splits a path at {os.pathsep!r}": os.pathsep in path,
        "takes '${' for a reference to another setting": "${" in path,
        "drops a space at the end of a path": path != path.rstrip(),
        "cannot store a path that has a control character": any(x < " " for x in path),
    }
    if fault := next(filter(faults.get, faults), None):
        raise InputError(f"--output is {path!r}, and fairseq {fault}; choose another folder")

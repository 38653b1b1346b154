"""The commands that `prepare` and `import-hf` print."""

from ..compat.presets import PACKAGE

USER_DIR = ("--user-dir", PACKAGE)
NEXT_LINE = " \\\n    "

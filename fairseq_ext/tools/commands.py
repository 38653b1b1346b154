"""The commands that `prepare` and `import-hf` print."""

from pathlib import Path

USER_DIR = ("--user-dir", str(Path(__file__).parents[1]))
NEXT_LINE = " \\\n    "

"""Private. The `fairseq-ext` command. Heavy imports wait until a subcommand needs them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fairseq-ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("user-dir", help="print the path to pass as --user-dir")
    parser.parse_args(argv)
    print(Path(__file__).parent.parent)
    return 0

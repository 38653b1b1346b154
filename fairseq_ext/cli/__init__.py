"""The `fairseq-ext` command. Heavy imports wait until a subcommand needs them."""

from __future__ import annotations

import argparse
import io
import logging
import signal
import sys
from collections.abc import Sequence

from ..compat.presets import PACKAGE
from ..compat.requirements import absent_packages
from ..files import InputError
from . import classification, conversion, doctor, scoring, scripts, transcription


def _print_user_dir(_: argparse.Namespace) -> None:
    print(PACKAGE)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fairseq-ext", description="Tools that go with fairseq-ext's criterions."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    user_dir = commands.add_parser("user-dir", help="print the path to pass as --user-dir")
    user_dir.set_defaults(run=_print_user_dir)
    check = commands.add_parser("doctor", help="check the installation, and list the repairs")
    check.set_defaults(run=doctor.run)
    classification.add_commands(commands)
    transcription.add_commands(commands)
    scoring.add_commands(commands)
    conversion.add_commands(commands)
    scripts.add_commands(commands)
    args = parser.parse_args(argv)
    if args.run is not doctor.run and (problem := absent_packages()):
        print(problem, file=sys.stderr)
        # The path is still of use to a project's own script, which finds its fairseq beside it.
        if args.run is not _print_user_dir:
            return 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels, on a terminal that lacks them
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    # torchrun and job schedulers stop a process with SIGTERM, which would skip `finally` blocks.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return args.run(args) or 0
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

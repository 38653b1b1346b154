"""The subcommand `transcribe`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any


def _transcribe(args: argparse.Namespace) -> int:
    from fairseq.utils import import_user_module

    from ..tools.transcription.transcribe import transcribe

    import_user_module(args)
    names = ("references", "data", "encoding", "max_seconds", "cpu")
    options = {name: getattr(args, name) for name in names}
    summary = transcribe(args.checkpoint, args.input, args.output, **options)
    for fault in summary.faults:
        print(f"error: {fault}", file=sys.stderr)
    some = f", for {summary.clips} clips" if summary.written < summary.clips else ""
    print(f"Wrote {summary.written} transcripts to {args.output}{some}")
    rates = {"wer": (*summary.words, "words"), "cer": (*summary.characters, "characters")}
    for name, (errors, length, units) in rates.items():
        if length:
            print(
                f"{name} {100 * errors / length:.3f} ({errors} errors in the {length} {units} of "
                f"{summary.references})"
            )
    return 1 if summary.faults else 0


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("transcribe", help="turn audio into text with a CTC checkpoint")
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("--input", type=Path, required=True, metavar="MANIFEST", help="or a folder, or one clip")
    add("--output", type=Path, required=True, metavar="FILE", help="*.tsv, *.csv or *.jsonl")
    add(
        "--references",
        type=Path,
        metavar="FILE",
        help="a line of words for each clip; default: the manifest's label file",
    )
    add(
        "--max-seconds",
        type=float,
        default=60,
        metavar="S",
        help="a longer recording goes through the model in windows (default: 60)",
    )
    add("--data", type=Path, metavar="DIR", help="the dictionary's, if the checkpoint has none")
    add("--encoding", help="of the manifest and the references; default: as detected")
    add("--user-dir", metavar="DIR", help="the package that defines a custom model")
    add("--cpu", action="store_true", help="do not use a GPU")
    parser.set_defaults(run=_transcribe)

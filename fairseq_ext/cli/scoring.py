"""The subcommand `score`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

_DESCRIPTION = """\
Give each line of a corpus its loss, under a left-to-right model or a CTC
recogniser. Under torchrun --no-python, the ranks share the lines.

columns:
  corpus    the language pair, under a multilingual task
  line      the line's number, from 1
  path      its clip, for speech
  tokens    the target's length
  nll_loss  its loss, in bits per token
  words, word_errors, characters, character_errors, text
            a recogniser's greedy transcript, and its errors
  note      why the line has no finite score:
              too_long    beyond the model's positions or --max-seconds; weight 1
              unreadable  the clip cannot be read; weight 1
              too_short   too few frames for its transcript; weight 0
"""


def _score(args: argparse.Namespace) -> None:
    from fairseq.utils import import_user_module

    from ..tools.scoring.score import score

    import_user_module(args)
    names = ("data", "split", "weights", "drop_ratio", "max_tokens", "max_seconds", "fp16", "cpu")
    summary = score(args.checkpoint, args.output, **{name: getattr(args, name) for name in names})
    if os.environ.get("RANK", "0") != "0":
        return
    notes = "".join(f", {count:,} {note}" for note, count in summary.notes.items())
    print(f"Wrote {summary.lines:,} rows to {args.output}{notes}")
    totals, means = summary.totals, []
    for name, top, bottom, scale in (
        ("nll_loss", "bits", "tokens", 1),
        ("wer", "word_errors", "words", 100),
        ("cer", "character_errors", "characters", 100),
    ):
        means += [f"{name} {scale * totals[top] / totals[bottom]:.3f}"] if totals[bottom] else []
    print(" | ".join(means) or "No line has a score")
    if args.weights:
        print(f"Wrote {args.weights}, in which {summary.dropped:,} lines have the weight 0")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "score",
        help="give each line of a corpus its loss",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("--data", type=Path, metavar="DIR", help="default: the folder that it was trained on")
    add("--split", required=True, metavar="NAME", help="such as train or valid")
    add(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="a row per line: .tsv, .csv or .jsonl",
    )
    add("--weights", type=Path, metavar="FILE", help="also write a file for --sentence-weights")
    add(
        "--drop-ratio",
        type=float,
        metavar="R",
        help="the worst share of each language pair, which gets the weight 0 (default: 0.1)",
    )
    add("--max-tokens", type=int, metavar="N", help="per batch; default: training's, or 4096")
    add("--max-seconds", type=float, metavar="S", help="of a clip (default: 60)")
    add("--user-dir", metavar="DIR", help="the package that defines a custom model")
    add("--fp16", action="store_true", help="run the model in half precision")
    add("--cpu", action="store_true", help="do not use a GPU")
    parser.set_defaults(run=_score)

"""The subcommands `import-hf`, `export-hf` and `average`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from ..files import InputError

# In seconds: the size of corpus that the printed command is for.
_TEN_HOURS = 36_000


def _import_hf(args: argparse.Namespace) -> None:
    from ..tools.conversion.families import SPEECH
    from ..tools.conversion.import_hf import import_hf
    from ..tools.recordings.start import ctc_command, pretrained_start

    if import_hf(args.model, args.output) is not SPEECH:
        print(f"Wrote {args.output}. Give it to `fairseq-ext prepare` as --pretrained.")
        return
    start = pretrained_start(args.output)
    print(
        f"Wrote {args.output}. For a table of recordings, give it to `fairseq-ext prepare "
        "--audio-column` as --pretrained."
        + " Its model.pt also serves `fairseq-ext transcribe`, and --teacher-path."
        * bool(start.letters)
        + " If $DATA has manifests, labels and dict.ltr.txt already, train with:\n",
        file=sys.stderr,
    )
    print(ctc_command('"$DATA"', "checkpoints", start, _TEN_HOURS * start.rate))


def _export_hf(args: argparse.Namespace) -> None:
    from ..tools.conversion.export_hf import export_hf

    export_hf(args.checkpoint, args.output, data=args.data, pretrained=args.pretrained)
    print(f"Wrote {args.output}. Give it to transformers' `from_pretrained` or `pipeline`.")


def _average(args: argparse.Namespace) -> None:
    from ..tools.conversion.average import average, choose

    paths, count = args.checkpoints, args.last if args.best is None else args.best
    if (count is not None) != (len(paths) == 1 and paths[0].is_dir()):
        raise InputError("give either checkpoint files, or one folder with --last N or --best N")
    if count is not None:
        paths = choose(paths[0], count, best=args.best is not None)
    used = average(paths, args.output)
    print(f"Wrote {args.output}, the mean of:", *used, sep="\n  ")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "import-hf", help="convert a Hugging Face RoBERTa, XLM-R, BART, wav2vec 2.0 or HuBERT"
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.set_defaults(run=_import_hf)

    parser = commands.add_parser("export-hf", help="convert such a model back to Hugging Face")
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data folder, if it has moved")
    parser.add_argument(
        "--pretrained", type=Path, metavar="DIR", help="a tokeniser, if the data records none"
    )
    parser.set_defaults(run=_export_hf)

    parser = commands.add_parser("average", help="write the mean of several checkpoints")
    parser.add_argument(
        "checkpoints", type=Path, nargs="+", metavar="CHECKPOINT", help="files, or one --save-dir"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--last", type=int, metavar="N", help="the folder's N latest")
    which.add_argument("--best", type=int, metavar="N", help="its N best in validation")
    parser.set_defaults(run=_average)

"""The subcommands `import-hf`, `export-hf` and `average`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..files import InputError


def _import_hf(args: argparse.Namespace) -> None:
    from ..tools.conversion.families import SPEECH
    from ..tools.conversion.import_hf import import_hf

    if import_hf(args.model, args.output) is not SPEECH:
        use = "it to `fairseq-ext prepare` as --pretrained"
    elif (args.output / "dict.ltr.txt").exists():
        use = "its model.pt to `fairseq-ext transcribe`, or as w2v_path or --teacher-path"
    else:
        use = "its model.pt as w2v_path"
    print(f"Wrote {args.output}. Give {use}.")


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
    average(paths, args.output)
    print(f"Wrote {args.output}, the mean of:", *paths, sep="\n  ")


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

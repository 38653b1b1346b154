"""The subcommands `prepare` and `predict`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from ..files import InputError
from ..tools.files.table import FORMATS, Reading


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the input (CSV, TSV, JSON Lines or plain text)")
    group.add_argument("--text-column", metavar="C", help="default: text, text_a or sentence")
    group.add_argument("--pair-column", metavar="C", help="the second text, for sentence pairs")
    group.add_argument("--label-column", metavar="C", help="default: label, category or the like")
    group.add_argument("--no-header", action="store_true", help="columns are numbers, from 1")
    group.add_argument("--delimiter", metavar="C", help="default: tab, comma, semicolon or bar")
    group.add_argument("--quote-char", metavar="C", help='what encloses a cell; default: "')
    group.add_argument("--quoting", choices=("csv", "none"), help="of a TSV; default: as it shows")
    group.add_argument("--input-format", choices=FORMATS, help="default: from the name and content")
    group.add_argument("--encoding", help="default: UTF-8, UTF-16 or Windows-1252, as detected")


def _table_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.pair_column and not args.text_column:
        raise InputError("--pair-column needs --text-column too")
    return {
        "text_columns": [name for name in (args.text_column, args.pair_column) if name],
        "label_column": args.label_column,
        "input_format": args.input_format,
        "encoding": args.encoding,
        "no_header": args.no_header,
        "quoting": args.quoting,
        "delimiter": args.delimiter,
        "quote_char": args.quote_char,
    }


def _prepare_recordings(args: argparse.Namespace, splits: dict[str, Path]) -> None:
    from ..tools.recordings.prepare import prepare_recordings

    for name in ("pair_column", "label_column", "target_column", "regression"):
        if getattr(args, name):
            raise InputError(f"--audio-column does not go with --{name.replace('_', '-')}")
    names = ("text_column", "audio_root", "pretrained", "max_seconds", *Reading._fields)
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    account, command = prepare_recordings(splits, args.output, args.audio_column, **options)
    print(f"{account}\nTrain with:\n", file=sys.stderr)
    print(command)


def _prepare(args: argparse.Namespace) -> None:
    splits = {name: path for name in ("train", "valid", "test") if (path := getattr(args, name))}
    if args.audio_column:
        _prepare_recordings(args, splits)
    elif args.audio_root or args.max_seconds is not None:
        raise InputError("--audio-root and --max-seconds need --audio-column too")
    elif not args.valid:
        raise InputError("give --valid, a table to validate on")
    else:
        _prepare_texts(args, splits)


def _prepare_texts(args: argparse.Namespace, splits: dict[str, Path]) -> None:
    from ..tools.classification.prepare import prepare
    from ..tools.classification.seq2seq import prepare_seq2seq

    options = {"pretrained": args.pretrained, **_table_options(args)}
    if args.target_column:
        if options.pop("label_column") or args.regression:
            raise InputError("--target-column goes with neither --label-column nor --regression")
        manifest, command = prepare_seq2seq(splits, args.output, args.target_column, **options)
        what = f"targets from {manifest['target_column']}. Train, and then generate, with"
    else:
        manifest, command = prepare(splits, args.output, regression=args.regression, **options)
        labels = "numbers" if args.regression else f"{len(manifest['labels'])} labels"
        what = f"{labels} from {manifest['label_column']}. Train with"
    rows = ", ".join(f"{count:,} {split}" for split, count in manifest["rows"].items())
    texts = " and ".join(manifest["text_columns"])
    print(f"Wrote {args.output}: {rows} rows; text from {texts}; {what}:\n", file=sys.stderr)
    print(command)


def _predict(args: argparse.Namespace) -> None:
    from fairseq.utils import import_user_module

    from ..tools.classification.predict import predict

    import_user_module(args)
    summary = predict(
        args.checkpoint,
        args.input,
        args.output,
        data=args.data,
        pretrained=args.pretrained,
        output_logits=args.output_logits,
        output_prob=args.output_prob,
        max_tokens=args.max_tokens,
        cpu=args.cpu,
        no_labels=args.no_labels,
        **_table_options(args),
    )
    if os.environ.get("RANK", "0") != "0":
        return
    print(
        f"Wrote {summary.rows} rows to {args.output}: {summary.truncated} truncated, "
        f"{summary.empty} empty"
    )
    if summary.labels and (args.output_logits or args.output_prob):
        print("Order of logits and prob:", json.dumps(summary.labels, ensure_ascii=False))
    if summary.metrics:
        print(" | ".join(f"{name} {value:.4f}" for name, value in summary.metrics.items()))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("prepare", help="turn tables into a data folder")
    for split in ("train", "valid", "test"):
        parser.add_argument(f"--{split}", type=Path, required=split == "train", metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--pretrained",
        type=Path,
        metavar="DIR",
        help="a folder from import-hf; for recordings, also a checkpoint of wav2vec 2.0 or HuBERT",
    )
    parser.add_argument("--target-column", metavar="C", help="a text to generate, for BART")
    parser.add_argument("--regression", action="store_true", help="the labels are numbers to fit")
    add = parser.add_argument_group("recordings (--valid may be left out)").add_argument
    add("--audio-column", metavar="C", help="each clip's file; the text is then its transcript")
    add(
        "--audio-root",
        type=Path,
        metavar="DIR",
        help="default: the table's folder, its clips/, wavs/, wav/ or audio/, or the current one",
    )
    add("--max-seconds", type=float, metavar="S", help="the longest to train on (default: 30)")
    _add_table_flags(parser)
    parser.set_defaults(run=_prepare)

    parser = commands.add_parser("predict", help="label raw text with a trained checkpoint")
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--input", required=True, metavar="FILE")
    parser.add_argument(
        "--output", required=True, metavar="FILE", help="*.tsv, *.csv, *.jsonl or *.json"
    )
    parser.add_argument(
        "--output-logits", "--output_logits", action="store_true", help="add logits"
    )
    parser.add_argument(
        "--output-prob", "--output_prob", action="store_true", help="add probabilities"
    )
    parser.add_argument("--data", metavar="DIR", help="the data folder, if it has moved")
    parser.add_argument("--pretrained", metavar="DIR", help="a tokeniser, if the data records none")
    parser.add_argument("--user-dir", metavar="DIR", help="the package that defines a custom model")
    parser.add_argument("--max-tokens", type=int, default=4096, help="per batch (default: 4096)")
    parser.add_argument("--no-labels", action="store_true", help="take no column for the labels")
    parser.add_argument("--cpu", action="store_true", help="do not use a GPU")
    _add_table_flags(parser)
    parser.set_defaults(run=_predict)

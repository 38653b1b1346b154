"""From a labelled table to predictions: import-hf (if asked), prepare, train, predict."""

from __future__ import annotations

import argparse
import csv
import random
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from examples.commands import run, show_progress
from fairseq_ext.files import InputError
from fairseq_ext.tools.files.columns import Columns
from fairseq_ext.tools.files.table import Row, Table


def write_table(path: Path, rows: Sequence[Row]) -> Path:
    """The working copy keeps each text as it is, since only `prepare` reads it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*("text_a", "text_b")[: len(rows[0].texts)], "label"])
        writer.writerows([*row.texts, row.label] for row in rows)
    return path


def hold_out(rows: Iterable[Row]) -> tuple[list[Row], list[Row]]:
    """A tenth for validation, leaving every label in the training part."""
    shuffled, seen = list(rows), set()
    random.Random(0).shuffle(shuffled)
    train: list[Row] = []
    valid: list[Row] = []
    for row in shuffled:
        (valid if row.label in seen and len(valid) < len(shuffled) / 10 else train).append(row)
        seen.add(row.label)
    return train, valid


def prepare_and_train(
    splits: dict[str, Sequence[Row]], work: Path, *, pretrained: Path | None = None, flags: str = ""
) -> Path:
    """Returns the folder of checkpoints. `flags` are added to the command that `prepare` prints."""
    options: list[object] = ["--pretrained", pretrained] if pretrained else []
    for split, rows in splits.items():
        options += [f"--{split}", write_table(work / f"{split}.csv", rows)]
    printed = run(
        "fairseq-ext", "prepare --output", work / "data", *options, log=work / "prepare.log"
    )
    command = printed[printed.index("fairseq-train ") :].replace("\\\n", " ")
    run(
        *command.split(maxsplit=1),
        f"--log-format json --log-interval 100 --num-workers 0 {flags}",
        log=work / "train.log",
        on_record=show_progress("loss", "accuracy", "f1_macro"),
    )
    return work / "data-checkpoints"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="a tenth is held out to validate")
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder to work in")
    parser.add_argument("--model", help="a Hugging Face RoBERTa; without it, train from scratch")
    parser.add_argument("--text-column", nargs="+", default=())
    parser.add_argument("--label-column")
    args, training_flags = parser.parse_known_args()
    work = args.output
    if work.exists() and any(work.iterdir()):
        parser.error(f"{work} is not empty; choose a new folder")
    try:
        train, valid = hold_out(
            Table(args.train, Columns.of(args.text_column, args.label_column, True))
        )
        test = list(Table(args.test, Columns.of(args.text_column, args.label_column)))
        if not (valid and test):
            raise InputError("--train needs several rows of a label, and --test at least one row")
    except InputError as error:
        raise SystemExit(f"error: {error}") from None

    pretrained = work / "pretrained" if args.model else None
    if pretrained:
        model = shlex.quote(args.model)
        run("fairseq-ext", "import-hf", model, "--output", pretrained, log=work / "import.log")
    splits: dict[str, Sequence[Row]] = {"train": train, "valid": valid}
    checkpoints = prepare_and_train(
        splits, work, pretrained=pretrained, flags=shlex.join(training_flags)
    )
    files = ("--input", write_table(work / "test.csv", test), "--output", work / "predictions.tsv")
    report = run(
        "fairseq-ext",
        "predict",
        checkpoints / "checkpoint_best.pt",
        *files,
        log=work / "predict.log",
    )
    print(report[report.index("Wrote ") :], end="")


if __name__ == "__main__":
    main()

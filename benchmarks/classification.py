"""Banking77 from scratch, and the speed and memory of `prepare` and `predict`."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks.harness import Step, compare
from benchmarks.report import table
from benchmarks.training import WORK
from benchmarks.usage import usage_of
from examples.classification.run import hold_out, prepare_and_train, write_table
from examples.commands import USER_DIR, read_records, run
from fairseq_ext.tools.files.columns import Columns
from fairseq_ext.tools.files.table import Row, Table

SCRATCH = WORK / "banking77"
BEST = SCRATCH / "data-checkpoints" / "checkpoint_best.pt"


def rows_of(banking77: Path, split: str) -> list[Row]:
    return list(Table(banking77 / f"{split}.csv", Columns()))


def from_scratch(banking77: Path) -> str:
    from fairseq_ext.tools.classification.predict import predict

    shutil.rmtree(SCRATCH, ignore_errors=True)
    started = time.monotonic()
    train, valid = hold_out(rows_of(banking77, "train"))
    prepare_and_train({"train": train, "valid": valid, "test": rows_of(banking77, "test")}, SCRATCH)
    seconds = time.monotonic() - started
    predicted = predict(BEST, banking77 / "test.csv", SCRATCH / "out.tsv", progress=False).metrics
    log = run(
        "fairseq-validate",
        *(SCRATCH / "data", "--path", BEST, "--user-dir", USER_DIR),
        "--task sentence_prediction --criterion sentence_prediction_r3f",
        "--valid-subset test --batch-size 64 --log-format json",
        log=SCRATCH / "validate.log",
    )
    keys = ("accuracy", "f1_macro", "mcc")
    rows = [
        [f"`{name}`", *(f"{scores[key]:.4f}" for key in keys)]
        for name, scores in (
            ("fairseq-ext predict", predicted),
            ("fairseq-validate", read_records(log, "test")[-1]),
        )
    ]
    return (
        table(["Test set, by", *keys], rows) + f"\n\nPreparing and training took {seconds:.0f} s."
    )


def _streaming(path: Path) -> Step:
    from fairseq_ext.tools.classification.predict import predict

    return partial(predict, BEST, path, path.with_suffix(".tsv"), progress=False, cpu=True)


def _hub_row_by_row(path: Path) -> Step:
    from fairseq.models.roberta import RobertaModel

    from fairseq_ext.tools.classification.classifier import Classifier

    hub = RobertaModel.from_pretrained(
        str(BEST.parent), BEST.name, str((SCRATCH / "data").resolve()), bpe=None
    ).eval()
    classifier = Classifier(BEST, None, None, torch.device("cpu"))
    sequences = classifier.encode([row.texts for row in Table(path, Columns())])

    @torch.inference_mode()
    def step() -> None:
        for sequence in sequences:
            hub.predict("sentence_classification_head", torch.tensor(sequence)).argmax()

    return step


def predict(banking77: Path) -> str:
    if not BEST.exists():
        from_scratch(banking77)
    small, large = (
        write_table(
            SCRATCH / f"{count}.csv", list(islice(cycle(rows_of(banking77, "test")), count))
        )
        for count in (10_000, 100_000)
    )
    contenders = {
        "hub interface, 10,000 rows": partial(_hub_row_by_row, small),
        "`predict`, 10,000 rows": partial(_streaming, small),
        "`predict`, 100,000 rows": partial(_streaming, large),
    }
    rows = [
        [name, f"{seconds:.1f}", "" if "hub" in name else f"{megabytes:.0f}"]
        for name, (seconds, megabytes) in compare(contenders, rounds=1).items()
    ]
    return table(["Contender", "Seconds", "Extra MB"], rows)


def prepare(banking77: Path) -> str:
    """A whole process, start-up included, on a million rows."""
    rows = rows_of(banking77, "train")
    large = write_table(SCRATCH / "million.csv", list(islice(cycle(rows), 1_000_000)))
    small = write_table(SCRATCH / "few.csv", rows[:100])
    results = []
    for name, flags in (("found out", []), ("`--encoding utf-8`", ["--encoding", "utf-8"])):
        shutil.rmtree(output := SCRATCH / "million", ignore_errors=True)
        files = ["--train", str(large), "--valid", str(small), "--output", str(output)]
        program = str(Path(sys.executable).with_name("fairseq-ext"))
        _, usage = usage_of(partial(subprocess.check_output, [program, "prepare", *files, *flags]))
        results.append([name, f"{usage.cpu_seconds:.0f}", f"{usage.peak_megabytes:.0f}"])
    return table(["Encoding", "CPU seconds", "Peak MB"], results)

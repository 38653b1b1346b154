"""FacebookAI/roberta-base, imported and fine-tuned. It is downloaded on first use."""

from __future__ import annotations

import random
import shutil
import statistics
from pathlib import Path

from benchmarks.classification import rows_of
from benchmarks.conversion import imported
from benchmarks.report import table
from benchmarks.training import WORK
from examples.classification.run import prepare_and_train

MODEL = "FacebookAI/roberta-base"
INTENTS, PER_INTENT = 8, 24
SEEDS = (1, 2, 3)
METHODS = {
    "plain": "--r3f-lambda 0",
    "R3F": "--eps 1e-5",
    "R4F": "--eps 1e-5 --spectral-norm-classification-head",
}


def fine_tuning(banking77: Path) -> str:
    from fairseq_ext.tools.classification.predict import predict

    generator = random.Random(0)
    train, test = rows_of(banking77, "train"), rows_of(banking77, "test")
    intents = generator.sample(sorted({row.label or "" for row in train}), INTENTS)
    drawn = [
        generator.sample([r for r in train if r.label == name], PER_INTENT + 1) for name in intents
    ]
    splits = {
        "train": [row for rows in drawn for row in rows[1:]],
        "valid": [rows[0] for rows in drawn],
        "test": [row for row in test if row.label in intents],
    }
    schedule = (
        "--batch-size 4 --required-batch-size-multiple 1 --lr 4e-5 --warmup-updates 8 "
        "--total-num-update 72 --max-update 72 --disable-validation --save-interval 9 "
        "--no-save-optimizer-state --log-interval 12 --cpu"
    )
    rows, work = [], WORK / "fine-tuning"
    for name, flags in METHODS.items():
        accuracies = []
        for seed in SEEDS:
            shutil.rmtree(work, ignore_errors=True)
            checkpoints = prepare_and_train(
                {**splits},
                work,
                pretrained=imported(MODEL),
                flags=f"{schedule} {flags} --seed {seed}",
            )
            summary = predict(checkpoints / "checkpoint_last.pt", work / "test.csv", work / "out")
            accuracies.append(summary.metrics["accuracy"])
        spread = f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"
        rows.append([name, spread, ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)])
    return table(["Method", "Test accuracy", "Each seed"], rows)

"""Whole training runs through fairseq-train, on Multi30k."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.report import table
from examples.commands import read_records
from examples.translation import pipeline
from examples.translation.corpus import read_corpus

WORK = Path("runs/bench")
STOCK, FUSED = "label_smoothed_cross_entropy", "fused_label_smoothed_cross_entropy"


@cache
def full_vocabulary(multi30k: Path) -> Path:
    return pipeline.preprocess(read_corpus(multi30k, "de", "en"), WORK / "full")


def words_per_second(multi30k: Path) -> str:
    options = (
        f"{pipeline.transformer()} --max-tokens 2048 --label-smoothing 0.1 --lr 1e-3 "
        "--max-update 40 --log-interval 10 --disable-validation --no-save --cpu"
    )
    speeds: dict[str, list[float]] = {STOCK: [], FUSED: []}
    for criterion in [STOCK, FUSED] * 2:
        log = pipeline.train(
            full_vocabulary(multi30k), WORK / "speed", options, "--criterion", criterion
        )
        speeds[criterion] += [record["wps"] for record in read_records(log, "train_inner")[1:]]
    rows = [
        [f"`{name}`", f"{median(wps):,.0f}", f"{median(wps) / median(speeds[STOCK]):.2f}"]
        for name, wps in speeds.items()
    ]
    return table(["Criterion", "Words per second", "× stock"], rows)

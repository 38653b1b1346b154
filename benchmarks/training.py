"""Whole updates on Multi30k, and the flags that the other training runs share."""

from __future__ import annotations

from pathlib import Path
from timeit import timeit

from benchmarks.allocators import both_ways
from benchmarks.report import table
from benchmarks.updates import Updates
from examples.translation import pipeline
from examples.translation.corpus import read_corpus

WORK = Path("runs/bench")
STOCK, FUSED = "label_smoothed_cross_entropy", "fused_label_smoothed_cross_entropy"

# A model and vocabulary small enough for runs of several epochs on two cores.
SMALL_VOCABULARY = "--nwordssrc 4000 --nwordstgt 2000"
SMALL_RUN = (
    "--share-decoder-input-output-embed --encoder-normalize-before --decoder-normalize-before "
    "--label-smoothing 0.1 --max-tokens 1024 --lr 5e-3 --lr-scheduler inverse_sqrt "
    "--warmup-updates 100 --log-interval 100 --validate-interval 100 --cpu"
)


# Each row's name, and its flags.
PAIRINGS = {
    "stock": f"--criterion {STOCK} --optimizer adam",
    "our criterion": f"--criterion {FUSED} --optimizer adam",
    "with `fused_adam`": f"--criterion {FUSED} --optimizer fused_adam",
}


def _speeds(data: Path) -> dict[str, float]:
    model = f"{pipeline.transformer()} --max-tokens 2048 --label-smoothing 0.1 --cpu"
    runs = {name: Updates(data, model, own) for name, own in PAIRINGS.items()}
    for updates in runs.values():
        updates()
    seconds = dict.fromkeys(runs, 0.0)
    for name, updates in list(runs.items()) * 40:
        seconds[name] += timeit(updates, number=1)
    return {name: sum(updates.tokens[1:]) / seconds[name] for name, updates in runs.items()}


def words_per_second(multi30k: Path) -> str:
    rows = {name: [name] for name in PAIRINGS}
    data = pipeline.preprocess(read_corpus(multi30k, "de", "en"), WORK / "full")
    for speeds in both_ways(_speeds, data):
        stock, *_ = speeds.values()
        for name, speed in speeds.items():
            rows[name] += [f"{speed:,.0f}", f"{speed / stock:.2f}"]
    header = ["Words per second", "× stock", "Words per second, kept", "× stock"]
    return table(["Multi30k", *header], rows.values())

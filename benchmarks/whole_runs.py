"""The peak memory and the speed of whole `fairseq-train` runs with a large vocabulary."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.allocators import both_ways, keeps_freed_memory
from benchmarks.report import table
from benchmarks.training import FUSED, STOCK, WORK, pairings
from benchmarks.usage import usage_of
from examples.commands import read_records, run
from examples.translation import pipeline

_RUN = "--lr 1e-4 --max-update 4 --log-interval 1 --disable-validation --no-save --cpu"


def _rows(data: Path | None, options: str, smaller: str, stock: str, fused: str) -> list[list[str]]:
    """With freed memory kept, stock needs the flags `smaller` to stay under 8 GB."""
    runs = pairings(stock, fused)
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    first, *_ = runs
    peaks = dict.fromkeys(speeds, 0.0)
    for name, own in list(runs.items()) * 2:
        flags = f"{options} {smaller * keeps_freed_memory()} {own} {_RUN}"
        log, usage = usage_of(partial(pipeline.train, data, WORK / "whole-run", flags))
        speeds[name] += [record["wps"] for record in read_records(log, "train_inner")[1:]]
        peaks[name] = max(peaks[name], usage.peak_megabytes)
    return [
        [
            name,
            "kept" if keeps_freed_memory() else "default",
            f"{peaks[name]:,.0f}",
            f"{peaks[name] / peaks[first]:.2f}",
            f"{median(wps):,.0f}",
            f"{median(wps) / median(speeds[first]):.2f}",
        ]
        for name, wps in speeds.items()
    ]


def _compare(data: Path | None, options: str, smaller: str, stock: str, fused: str) -> str:
    default, kept = both_ways(_rows, data, options, smaller, stock, fused)
    header = [
        "Criterion and optimiser",
        "Allocator",
        "Peak MB",
        "× stock",
        "Words per second",
        "× stock",
    ]
    return table(header, default + kept)


def translation() -> str:
    options = (
        "--task dummy_mt --dict-size 255996 --src-len 32 --tgt-len 32 --batch-size 48 "
        f"{pipeline.transformer(dim=256, ffn=1024)} --share-all-embeddings --label-smoothing 0.1"
    )
    return _compare(None, options, "--dict-size 127996", STOCK, FUSED)


def masked_lm(multi30k: Path) -> str:
    """Multi30k's English, under a dictionary that is filled up to XLM-R's size."""
    folder = WORK / "masked-lm"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    words = sorted(set((multi30k / "train.en").read_text(encoding="utf-8").split()))
    # fairseq adds four special symbols, and the task adds <mask>.
    words += [f"unused{number}" for number in range(250002 - 5 - len(words))]
    (folder / "words.txt").write_text("".join(f"{word} 1\n" for word in words), encoding="utf-8")
    texts = ("--trainpref", multi30k / "train.en", "--validpref", multi30k / "valid.en")
    files = (*texts, "--srcdict", folder / "words.txt")
    run("fairseq-preprocess", "--only-source", *files, "--destdir", folder, log=folder / "log")
    options = (
        "--task masked_lm --tokens-per-sample 128 --batch-size 48 --arch roberta "
        "--encoder-layers 2 --encoder-embed-dim 256 --encoder-ffn-embed-dim 1024 "
        "--encoder-attention-heads 4"
    )
    return _compare(folder, options, "--batch-size 32", "masked_lm", "fused_masked_lm")

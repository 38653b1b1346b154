"""The peak memory and the speed of whole `fairseq-train` runs with a large vocabulary."""

from __future__ import annotations

from functools import partial
from statistics import median

from benchmarks.allocators import both_ways, keeps_freed_memory
from benchmarks.report import table
from benchmarks.training import PAIRINGS, WORK
from benchmarks.usage import peak_megabytes_of
from examples.commands import read_records
from examples.translation import pipeline

_RUN = (
    "--task dummy_mt --src-len 32 --tgt-len 32 --batch-size 48 "
    f"{pipeline.transformer(dim=256, ffn=1024)} --share-all-embeddings --label-smoothing 0.1 "
    "--lr 1e-4 --max-update 4 --log-interval 1 --disable-validation --no-save --cpu"
)


def _rows() -> list[list[str]]:
    # With freed memory kept, stock needs the smaller vocabulary to stay under 8 GB.
    words, suffix = (128000, ", kept") if keeps_freed_memory() else (256000, "")
    speeds: dict[str, list[float]] = {name: [] for name in PAIRINGS}
    peaks = dict.fromkeys(PAIRINGS, 0.0)
    for name, own in list(PAIRINGS.items()) * 2:
        flags = f"{_RUN} --dict-size {words - 4} {own}"
        log, peak = peak_megabytes_of(partial(pipeline.train, None, WORK / "whole-run", flags))
        speeds[name] += [record["wps"] for record in read_records(log, "train_inner")[1:]]
        peaks[name] = max(peaks[name], peak)
    return [
        [
            name + suffix,
            f"{peaks[name]:,.0f}",
            f"{peaks[name] / peaks['stock']:.2f}",
            f"{median(wps):,.0f}",
            f"{median(wps) / median(speeds['stock']):.2f}",
        ]
        for name, wps in speeds.items()
    ]


def translation() -> str:
    default, kept = both_ways(_rows)
    header = ["Large vocabulary", "Peak MB", "× stock", "Words per second", "× stock"]
    return table(header, default + kept)

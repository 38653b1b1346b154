"""Run benchmarks and print their tables. With no name, runs all that have their data."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    counts,
    ctc,
    deferred,
    expressions,
    heads,
    host,
    optimizer,
    plot,
    report,
    risk,
    speech,
    terms,
    training,
    update_counts,
    whole_runs,
)

# The benchmark, and the data set that it needs.
BENCHMARKS: dict[str, tuple[Callable[..., str], str | None]] = {
    "updates": (update_counts.tables, None),
    "updates-host": (host.by_recipe, None),
    "counts": (counts.tables, None),
    "cross-entropy": (heads.cross_entropy, None),
    "r3f": (heads.r3f, None),
    "deferred": (deferred.heads, None),
    "expression-r3f": (lambda: expressions.on_the_cpu("R3F"), None),
    "expression-rdrop": (lambda: expressions.on_the_cpu("R-Drop"), None),
    "expression-counts": (expressions.counted, None),
    "ctc": (ctc.head, None),
    "hubert": (speech.hubert, None),
    "optimizer": (optimizer.step, None),
    "words-per-second": (training.words_per_second, "multi30k"),
    "deferred-updates": (deferred.whole_updates, "multi30k"),
    "large-vocabulary": (whole_runs.translation, None),
    "sweep": (terms.sweep, "multi30k"),
    "named-language-model": (terms.language_model, "multi30k"),
    "named-ctc": (terms.ctc, "multi30k"),
    "overfitting": (terms.overfitting, "multi30k"),
    "mrt-sweep": (risk.sweep, "multi30k"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="the folder that holds multi30k/")
    parser.add_argument("--publish", action="store_true", help="write into docs/benchmarks.md")
    args = parser.parse_args()
    for name in args.names:
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
        if BENCHMARKS[name][1] and not args.data:
            parser.error(f"{name} needs --data, a folder that holds {BENCHMARKS[name][1]}/")
    for name in args.names or BENCHMARKS:
        benchmark, data_set = BENCHMARKS[name]
        if data_set and not args.data:
            print(f"\n## {name}: skipped, since it needs --data with {data_set}/")
            continue
        print(f"\n## {name}", flush=True)
        text = benchmark(args.data / data_set) if data_set else benchmark()
        print(text, flush=True)
        if args.publish:
            report.publish(name, text)
    if args.publish and (not args.names or {"cross-entropy", "r3f"} & set(args.names)):
        plot.draw()


if __name__ == "__main__":
    main()

"""Run benchmarks and print their tables. With no name, runs all that have their data."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    classification,
    contrastive,
    conversion,
    counts,
    ctc,
    deferred,
    heads,
    host,
    optimizer,
    overhead,
    plot,
    report,
    risk,
    roberta,
    sentences,
    sharded,
    speech,
    startup,
    terms,
    training,
    transcription,
    update_counts,
    weighted,
    whole_runs,
)

# The benchmark, and the data set that it needs.
BENCHMARKS: dict[str, tuple[Callable[..., str], str | None]] = {
    "updates": (update_counts.tables, None),
    "updates-host": (host.by_recipe, None),
    "counts": (counts.tables, None),
    "kernels": (counts.kernels, None),
    "host": (host.one_update, None),
    "cross-entropy": (heads.cross_entropy, None),
    "linear-loss": (heads.linear_loss, None),
    "r3f": (heads.r3f, None),
    "paired": (heads.paired, None),
    "rdrop": (heads.rdrop, None),
    "distillation": (heads.distillation, None),
    "all-terms": (heads.all_terms, None),
    "own-term": (heads.own_term, None),
    "deferred": (deferred.heads, None),
    "weights": (weighted.head, None),
    "start-up": (startup.hook, None),
    "profile": (heads.profile, None),
    "scaling": (heads.scaling, None),
    "sharded": (sharded.memory, None),
    "contrastive": (contrastive.loss, None),
    "contrastive-large": (contrastive.large_batch, None),
    "speech-counts": (speech.counts, None),
    "ctc": (ctc.head, None),
    "transcribe": (transcription.by_length, None),
    "hubert": (speech.hubert, None),
    "wav2vec": (speech.wav2vec, None),
    "optimizer": (optimizer.step, None),
    "words-per-second": (training.words_per_second, "multi30k"),
    "deferred-updates": (deferred.whole_updates, "multi30k"),
    "terms": (training.terms_on_two_ranks, "multi30k"),
    "large-vocabulary": (whole_runs.translation, None),
    "masked-lm": (whole_runs.masked_lm, "multi30k"),
    "fp16": (training.fp16_curves, "multi30k"),
    "statistics": (overhead.running_statistics, "multi30k"),
    "by-corpus": (weighted.report_by_corpus, "multi30k"),
    "drop-worst": (training.drop_worst, "multi30k"),
    "sweep": (terms.sweep, "multi30k"),
    "named-translation": (terms.translation, "multi30k"),
    "named-language-model": (terms.language_model, "multi30k"),
    "named-ctc": (terms.ctc, "multi30k"),
    "overfitting": (terms.overfitting, "multi30k"),
    "filtering": (training.filtering, "multi30k"),
    "mrt-sweep": (risk.sweep, "multi30k"),
    "mrt": (risk.gain, "multi30k"),
    "candidates": (sentences.candidates, "multi30k"),
    "report-generation": (sentences.validation, "multi30k"),
    "score": (sentences.score, "multi30k"),
    "retrieval": (contrastive.retrieval, "multi30k"),
    "banking77": (classification.from_scratch, "banking77"),
    "predict": (classification.predict, "banking77"),
    "import-hf": (conversion.agreement, "banking77"),
    "export-hf": (conversion.exported_classifiers, "banking77"),
    "prepare": (classification.prepare, "banking77"),
    "roberta": (roberta.fine_tuning, "banking77"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--data", type=Path, help="the folder that holds multi30k/ and banking77/")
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

"""Train a small transformer with R3F through stock fairseq-train, and try it on held-out text."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

from examples.commands import read_records
from examples.translation import pipeline
from examples.translation.corpus import pronunciations, read_corpus
from fairseq_ext.files import InputError

# A run this short cannot overfit, so it has no dropout.
R3F = (
    "--criterion label_smoothed_cross_entropy_r3f --label-smoothing 0.1 --dropout 0 "
    "--share-decoder-input-output-embed --encoder-normalize-before --decoder-normalize-before "
    "--max-tokens 768 --lr 4e-3 --lr-scheduler inverse_sqrt --warmup-updates 60 --log-interval 25"
)


def plot_loss(log: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for tag, key, style, label in (
        ("train_inner", "loss", "-", "training loss"),
        ("train_inner", "nll_loss", "-", "training NLL"),
        ("valid", "nll_loss", "o", "validation NLL"),
    ):
        records = read_records(log, tag)
        axes.plot(
            [r["num_updates"] for r in records], [r[key] for r in records], style, label=label
        )
    axes.set(xlabel="update", ylabel="bits per token", title="R3F on the fused head")
    axes.legend()
    figure.savefig(path, dpi=130)


def edit_distance(first: list[str], second: list[str]) -> int:
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        previous, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(previous[j] + (a != b), previous[j + 1] + 1, row[j] + 1))
    return row[-1]


def error_rates(hypotheses: list[str], references: list[str]) -> str:
    edits = [
        edit_distance(h.split(), r.split()) for h, r in zip(hypotheses, references, strict=True)
    ]
    phonemes = sum(len(reference.split()) for reference in references)
    return (
        f"phoneme error rate {sum(edits) / phonemes:.1%}, "
        f"word error rate {sum(map(bool, edits)) / len(edits):.1%}"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder with {train,valid,test}.{SRC,TGT}")
    parser.add_argument("--src", help="the source files' suffix")
    parser.add_argument("--tgt", help="the target files' suffix")
    parser.add_argument("--encoding", help="the files' encoding, if it cannot be detected")
    parser.add_argument("--minutes", type=float, default=3.0, help="training time (default: 3)")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where runs are kept")
    args = parser.parse_args()
    if len({bool(args.data), bool(args.src), bool(args.tgt)}) > 1:
        parser.error("give all three of DATA, SRC and TGT, as in: make demo DATA=dir SRC=de TGT=en")
    if not args.minutes > 0:
        parser.error(f"--minutes must be greater than 0, got {args.minutes}")
    return args


def main() -> None:
    args, started = parse_arguments(), time.monotonic()
    try:
        corpus = (
            read_corpus(args.data, args.src, args.tgt, args.encoding)
            if args.data
            else pronunciations()
        )
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    args.runs.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix="demo-", dir=args.runs))

    print(f"\n[1/3] Preprocessing {len(corpus['train']):,} pairs")
    data = pipeline.preprocess(corpus, work, "--nwordssrc 6000 --nwordstgt 4000")
    print(f"\n[2/3] Training for {args.minutes:g} minutes")
    limits = f"--stop-time-hours {args.minutes / 60:.6g} --max-epoch 100"
    log = pipeline.train(data, work / "model", pipeline.transformer(), R3F, limits)
    plot_loss(log, work / "loss.png")
    print(f"\n[3/3] Generating for {len(corpus['test']):,} held-out inputs")
    hypotheses = pipeline.generate(data, work / "model")

    sources, references = (list(side) for side in zip(*corpus["test"], strict=True))
    print()
    for source, hypothesis, reference in list(zip(sources, hypotheses, references, strict=True))[
        :8
    ]:
        if args.data:
            print(f"  {source}\n    model:     {hypothesis}\n    reference: {reference}")
        else:
            print(f"  {source.replace(' ', ''):16} {hypothesis:30} (reference: {reference})")
    if args.data:
        print(f"\nBLEU {pipeline.bleu(hypotheses, references):.1f}")
    else:
        print(f"\n{error_rates(hypotheses, references)}")
    print(f"loss plot: {work / 'loss.png'}\ntook {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()

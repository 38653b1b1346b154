"""Whole training runs through fairseq-train, on Multi30k."""

from __future__ import annotations

import random
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.report import table
from examples.commands import read_records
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


def validation_nll(log: str) -> str:
    return f"{read_records(log, 'valid')[-1]['nll_loss']:.3f}"


def drop_worst(multi30k: Path) -> str:
    corpus, generator = read_corpus(multi30k, "de", "en"), random.Random(0)
    pairs = corpus["train"]
    chosen = generator.sample(range(len(pairs)), len(pairs) // 5)
    targets = [pairs[index][1] for index in chosen]
    for index, target in zip(chosen, targets[1:] + targets[:1], strict=True):
        pairs[index] = (pairs[index][0], target)
    data = pipeline.preprocess(corpus, WORK / "noisy", SMALL_VOCABULARY)
    common = f"{pipeline.transformer(1, 64, 128)} {SMALL_RUN} --dropout 0 --max-update 1000"
    rows = []
    for flags in ("--drop-worst-ratio 0", "--drop-worst-ratio 0.2 --drop-worst-after 500"):
        log = pipeline.train(data, WORK / "drop-worst", common, "--criterion", FUSED, flags)
        hypotheses = pipeline.generate(data, WORK / "drop-worst")
        bleu = pipeline.bleu(hypotheses, [target for _, target in corpus["test"]])
        rows.append([f"`{flags}`", validation_nll(log), f"{bleu:.1f}"])
    return table(["Flags", "Validation NLL (bits)", "Test BLEU"], rows)


def objectives(multi30k: Path) -> str:
    corpus = read_corpus(multi30k, "de", "en")
    data = pipeline.preprocess(corpus, WORK / "small", SMALL_VOCABULARY)
    student = f"{pipeline.transformer(1, 64, 128)} --max-update 500"
    teacher = WORK / "objective-0" / "checkpoint_last.pt"
    runs = {
        "the teacher": (f"{pipeline.transformer(1, 128, 256)} --max-update 800", FUSED),
        "label smoothing": (student, FUSED),
        "R3F": (student, "label_smoothed_cross_entropy_r3f --r3f-lambda 0.01"),
        "R-Drop": (student, "fused_rdrop --rdrop-alpha 1"),
        "distilled student": (student, f"fused_distillation --teacher-path {teacher}"),
    }
    rows = []
    for index, (name, (model, criterion)) in enumerate(runs.items()):
        folder = WORK / f"objective-{index}"
        log = pipeline.train(data, folder, model, SMALL_RUN, "--dropout 0.1 --criterion", criterion)
        bleu = pipeline.bleu(
            pipeline.generate(data, folder), [target for _, target in corpus["test"]]
        )
        rows.append([name, f"`{criterion}`", validation_nll(log), f"{bleu:.1f}"])
    return table(["Run", "`--criterion`", "Validation NLL (bits)", "Test BLEU"], rows)

"""Whole training runs through fairseq-train, on Multi30k."""

from __future__ import annotations

import os
import random
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import fmean
from timeit import timeit
from unittest.mock import patch

import torch

from benchmarks.report import table
from benchmarks.updates import Updates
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
    model = f"{pipeline.transformer()} --max-tokens 2048 --label-smoothing 0.1 --cpu"
    runs = {
        name: Updates(full_vocabulary(multi30k), model, "--criterion", name)
        for name in (STOCK, FUSED)
    }
    for run in runs.values():
        run()
    seconds = dict.fromkeys(runs, 0.0)
    for name, run in list(runs.items()) * 40:
        seconds[name] += timeit(run, number=1)
    rows = [
        [
            f"`{name}`",
            f"{sum(run.tokens[1:]) / seconds[name]:,.0f}",
            f"{seconds[STOCK] / seconds[name]:.2f}",
        ]
        for name, run in runs.items()
    ]
    return table(["Criterion", "Words per second", "× stock"], rows)


def fp16_curves(multi30k: Path) -> str:
    """Real `fairseq-train --fp16`, through the kernels: on a GPU, or else their interpreter."""
    vocabulary = "--nwordssrc 4000 --nwordstgt 4001 --padding-factor 1"
    data = pipeline.preprocess(read_corpus(multi30k, "de", "en"), WORK / "odd", vocabulary)
    common = (
        f"{pipeline.transformer(1, 64, 128)} {SMALL_RUN.removesuffix(' --cpu')} --dropout 0 --fp16 "
        "--fp16-init-scale 4096 --max-tokens 128 --required-batch-size-multiple 1 "
        "--warmup-updates 20 --max-update 30 --log-interval 1 --disable-validation --no-save"
    )
    # Two passes overflow sooner than one doubled pass, and a skipped batch would shift the curve.
    r3f, kernels = "--eps 0.5 --r3f-lambda 5 --fp16-init-scale 16", "--loss-backend triton"
    runs: dict[str, tuple[object, ...]] = {
        "stock": (STOCK,),
        "fused": (FUSED, kernels),
        "plain R3F": ("plain_terms", r3f, "--user-dir", Path(__file__).parent / "plain_terms"),
        "fused R3F": ("label_smoothed_cross_entropy_r3f", r3f, kernels),
    }
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}

    def train(name: str) -> str:
        folder = WORK / f"fp16-{name.replace(' ', '-')}"
        return pipeline.train(data, folder, common, "--criterion", *runs[name])

    # Nothing is timed, and the interpreter uses one core. The slowest run starts first.
    with patch.dict(os.environ, interpreter, OMP_NUM_THREADS="1"), ThreadPool(2) as pool:
        logs = pool.map(train, list(runs)[::-1], chunksize=1)[::-1]
    rows, curves = [], []
    for name, log in zip(runs, logs, strict=True):
        curve = [record["loss"] for record in read_records(log, "train_inner")]
        curves.append(curve)
        pairs = zip(*curves[-2:], strict=True) if name.startswith("fused") else ()
        gaps = [abs(ours - theirs) for ours, theirs in pairs]
        means = (f"{fmean(curve[end - 10 : end]):.3f}" for end in (10, 20, 30))
        skipped = log.count("gradient overflow detected")
        rows.append([name, *means, skipped, f"{max(gaps):.3f}" if gaps else ""])
    header = ["Updates 1–10", "11–20", "21–30", "Overflows", "Largest gap in one update"]
    return table(["Loss in bits", *header], rows)


def terms_on_two_ranks(multi30k: Path) -> str:
    """A teacher, then students with R3F and distillation, through torchrun on gloo."""
    data, folder = full_vocabulary(multi30k), WORK / "terms"
    common = f"{pipeline.transformer()} {SMALL_RUN} --max-tokens 2048 --distributed-backend gloo"
    pipeline.train(data, folder / "teacher", common, "--max-update 200 --criterion", FUSED, ranks=2)
    student = (
        *(common, "--r3f-lambda 0.01 --distill-temperature 2 --max-update 20 --log-interval 1"),
        *(
            "--ddp-backend legacy_ddp --no-save --teacher-path",
            folder / "teacher/checkpoint_last.pt",
        ),
    )
    runs = {
        "plain formula": ("plain_terms --user-dir", Path(__file__).parent / "plain_terms"),
        "`--loss-terms r3f,distill`": (FUSED, "--loss-terms r3f,distill"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    nll = {}
    for name, criterion in list(runs.items()) * 2:
        log = pipeline.train(data, folder / "student", *student, "--criterion", *criterion, ranks=2)
        # `ups` has two decimals, which is too few here.
        seconds[name] += [x["wpb"] / x["wps"] for x in read_records(log, "train_inner")[1:]]
        nll[name] = validation_nll(log)
    ours = fmean(list(seconds.values())[1])
    rows = [[n, f"{fmean(x):.2f}", f"{fmean(x) / ours:.2f}", nll[n]] for n, x in seconds.items()]
    return table(["Student", "Seconds per update", "× ours", "Validation NLL (bits)"], rows)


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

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

from benchmarks.allocators import both_ways
from benchmarks.report import table
from benchmarks.updates import Updates
from examples.commands import read_records, run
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


def pairings(stock: str, fused: str) -> dict[str, str]:
    """Stock, our criterion alone, and with our optimiser: each row's name, and its flags."""
    pairs = ((stock, "adam"), (fused, "adam"), (fused, "fused_adam"))
    return {f"`{a}`, `{b}`": f"--criterion {a} --optimizer {b}" for a, b in pairs}


def _speeds(data: Path) -> dict[str, float]:
    model = f"{pipeline.transformer()} --max-tokens 2048 --label-smoothing 0.1 --cpu"
    runs = {name: Updates(data, model, own) for name, own in pairings(STOCK, FUSED).items()}
    for updates in runs.values():
        updates()
    seconds = dict.fromkeys(runs, 0.0)
    for name, updates in list(runs.items()) * 40:
        seconds[name] += timeit(updates, number=1)
    return {name: sum(updates.tokens[1:]) / seconds[name] for name, updates in runs.items()}


def words_per_second(multi30k: Path) -> str:
    rows = {name: [name] for name in pairings(STOCK, FUSED)}
    for speeds in both_ways(_speeds, full_vocabulary(multi30k)):
        stock, *_ = speeds.values()
        for name, speed in speeds.items():
            rows[name] += [f"{speed:,.0f}", f"{speed / stock:.2f}"]
    header = ["Words per second", "× stock", "Words per second, kept", "× stock"]
    return table(["Criterion and optimiser", *header], rows.values())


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


_TWO_RANKS = f"{pipeline.transformer()} {SMALL_RUN} --max-tokens 2048 --distributed-backend gloo"


def _students(data: Path, folder: Path) -> dict[str, float]:
    """Seconds per update."""
    student = (
        "--r3f-lambda 0.01 --eps 0.01 --distill-temperature 2 --max-update 10 --log-interval 1",
        "--ddp-backend legacy_ddp --no-save --disable-validation --teacher-path",
        folder / "teacher/checkpoint_last.pt",
    )
    runs = {
        "`--loss-terms r3f,distill`": (FUSED, "--loss-terms r3f,distill"),
        "plain formula": ("plain_terms --user-dir", Path(__file__).parent / "plain_terms"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for name, criterion in list(runs.items()) * 2:
        flags = (_TWO_RANKS, *student, "--criterion", *criterion)
        log = pipeline.train(data, folder / "student", *flags, ranks=2)
        # `ups` has two decimals, which is too few here.
        seconds[name] += [x["wpb"] / x["wps"] for x in read_records(log, "train_inner")[1:]]
    return {name: fmean(values) for name, values in seconds.items()}


def terms_on_two_ranks(multi30k: Path) -> str:
    """A teacher, then students with R3F and distillation, through torchrun on gloo."""
    data, folder = full_vocabulary(multi30k), WORK / "terms"
    teacher = f"{_TWO_RANKS} --max-update 50 --disable-validation --criterion {FUSED}"
    pipeline.train(data, folder / "teacher", teacher, ranks=2)
    rows: dict[str, list[str]] = {}
    for seconds in both_ways(_students, data, folder):
        ours = next(iter(seconds.values()))
        for name, value in seconds.items():
            rows.setdefault(name, [name]).extend([f"{value:.2f}", f"{value / ours:.2f}"])
    header = ["Seconds per update", "× ours", "Seconds per update, kept", "× ours"]
    return table(["Student", *header], rows.values())


def validation_nll(log: str) -> str:
    return f"{read_records(log, 'valid')[-1]['nll_loss']:.3f}"


def _noisy(multi30k: Path) -> tuple[Path, list[int], list[str]]:
    """The data, the lines whose targets were swapped, and the test set's references."""
    corpus, generator = read_corpus(multi30k, "de", "en"), random.Random(0)
    pairs = corpus["train"]
    chosen = generator.sample(range(len(pairs)), len(pairs) // 5)
    targets = [pairs[index][1] for index in chosen]
    for index, target in zip(chosen, targets[1:] + targets[:1], strict=True):
        pairs[index] = (pairs[index][0], target)
    data = pipeline.preprocess(corpus, WORK / "noisy", SMALL_VOCABULARY)
    return data, chosen, [target for _, target in corpus["test"]]


def _on_noisy(data: Path, references: list[str], flags: str) -> list[str]:
    common = f"{pipeline.transformer(1, 64, 128)} {SMALL_RUN} --dropout 0 --max-update 1000"
    log = pipeline.train(data, WORK / "on-noisy", common, "--criterion", FUSED, flags)
    bleu = pipeline.bleu(pipeline.generate(data, WORK / "on-noisy"), references)
    return [validation_nll(log), f"{bleu:.1f}"]


def drop_worst(multi30k: Path) -> str:
    data, _, references = _noisy(multi30k)
    flags = ("--drop-worst-ratio 0", "--drop-worst-ratio 0.2 --drop-worst-after 500")
    rows = [[f"`{own}`", *_on_noisy(data, references, own)] for own in flags]
    return table(["Flags", "Validation NLL (bits)", "Test BLEU"], rows)


def filtering(multi30k: Path) -> str:
    (data, swapped, references), folder = _noisy(multi30k), WORK / "noisy"
    rows = [["all lines", "0%", *_on_noisy(data, references, "")]]
    files = f"--output {folder}/scores.tsv --weights {folder}/weights.txt --drop-ratio 0.2"
    checkpoint = WORK / "on-noisy" / "checkpoint_last.pt"
    run("fairseq-ext", "score", checkpoint, "--split train", files, log=folder / "score.log")
    weights = (folder / "weights.txt").read_text(encoding="utf-8").split()
    found = fmean(weights[line] == "0" for line in swapped)
    flags = f"--sentence-weights {folder}/weights.txt --report-generation bleu,chrf"
    rows.append(["weighted by `score`", f"{found:.0%}", *_on_noisy(data, references, flags)])
    return table(
        ["Trained on", "Swapped lines dropped", "Validation NLL (bits)", "Test BLEU"], rows
    )

"""What the terms do to a model: how their defaults were chosen, and what they are for."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import fmean, stdev
from typing import TypeVar
from unittest.mock import patch

from benchmarks.report import table
from benchmarks.tones import RATE, write_tones
from benchmarks.training import FUSED, SMALL_RUN, SMALL_VOCABULARY, WORK
from examples.commands import read_records, run
from examples.translation import pipeline
from examples.translation.corpus import read_corpus

T = TypeVar("T")

NO_TERM = "--loss-terms none"
_SHORT = f"{pipeline.transformer(1, 64, 128)} {SMALL_RUN} --dropout 0.1 --criterion {FUSED}"


def each_seed(
    job: Callable[[Path, str], T], name: str, flags: Sequence[str], seeds: int
) -> dict[str, list[T]]:
    """`job(folder, flags)` for each seed. Nothing is timed, so each run gets one core."""
    runs = [f"{own} --seed {seed}" for seed in range(1, seeds + 1) for own in flags]

    def start(own: str) -> T:
        return job(WORK / name / re.sub(r"[^\w.]+", "-", own).strip("-"), own)

    with patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPool() as pool:
        results = pool.map(start, runs, chunksize=1)
    return {own: results[place :: len(flags)] for place, own in enumerate(flags)}


def label(flags: str) -> str:
    """A row's name, without the flags that the page gives for all of a table's rows."""
    return f"`{re.sub('--loss-terms | --r3f-normalize token| --teacher-path .*', '', flags)}`"


def _nll(log: str, choose: Callable[[list[float]], float] = lambda values: values[-1]) -> float:
    """Stock's `cross_entropy` and `ctc` log it as `loss`."""
    return choose([x.get("nll_loss") or x["loss"] for x in read_records(log, "valid")])


def _beside_no_term(found: Mapping[str, list[float]], title: str) -> str:
    rows = [
        [
            label(flags),
            f"{fmean(values):.3f}",
            f"{fmean(values) / fmean(found[NO_TERM]) - 1:+.1%}",
            ", ".join(f"{value:.3f}" for value in values),
        ]
        for flags, values in found.items()
    ]
    return table([title, "NLL", "Change", "Each seed"], rows)


def _named(*terms: str) -> list[str]:
    return [NO_TERM, *(f"--loss-terms {term}" for term in terms)]


def sweep(multi30k: Path) -> str:
    data = pipeline.preprocess(read_corpus(multi30k, "de", "en"), WORK / "small", SMALL_VOCABULARY)

    def job(folder: Path, own: str) -> float:
        return _nll(pipeline.train(data, folder, _SHORT, "--max-update 500 --no-save", own))

    r3f = "r3f --r3f-normalize token --r3f-lambda {} --eps {}"
    flags = _named(
        *(r3f.format(*x) for x in ((0.1, "10%"), (0.3, "10%"), (0.1, "30%"))),
        *(f"rdrop --rdrop-alpha {alpha}" for alpha in (0.3, 1, 3)),
    )
    return _beside_no_term(each_seed(job, "short", flags, seeds=2), "Translation")


def language_model(multi30k: Path) -> str:
    data = WORK / "language-model"
    texts = ("--trainpref", multi30k / "train.en", "--validpref", multi30k / "valid.en")
    (data / "dict.txt").unlink(missing_ok=True)
    options = ("--only-source --nwordssrc 2000", *texts, "--destdir", data)
    run("fairseq-preprocess", *options, log=data / "log")
    common = (
        "--task language_modeling --arch transformer_lm --decoder-layers 1 --decoder-embed-dim 64 "
        "--decoder-input-dim 64 --decoder-output-dim 64 --decoder-ffn-embed-dim 128 "
        "--decoder-attention-heads 2 --share-decoder-input-output-embed --dropout 0.1 "
        "--tokens-per-sample 512 --max-tokens 1024 --lr 5e-3 --lr-scheduler inverse_sqrt "
        "--warmup-updates 100 --max-update 500 --cpu --no-save --criterion fused_cross_entropy"
    )

    def job(folder: Path, own: str) -> float:
        return _nll(pipeline.train(data, folder, common, own))

    flags = _named("r3f", "r3f --r3f-lambda 0.01")
    return _beside_no_term(each_seed(job, "language-model", flags, seeds=2), "Language model")


def ctc(multi30k: Path) -> str:
    corpus = read_corpus(multi30k, "de", "en")
    sizes = {"train": 3000, "valid": 300}
    texts = {split: [text for _, text in corpus[split][:size]] for split, size in sizes.items()}
    data, encoder, teacher = write_tones(texts, WORK / "tones"), WORK / "encoder", WORK / "ctc"
    audio = f"--sample-rate {RATE} --batch-size 8 --cpu --data-buffer-size 0"
    untrained = (
        "--task audio_pretraining --arch wav2vec2 --criterion fused_wav2vec --infonce "
        "--conv-feature-layers [(64,80,40),(64,3,2)] --extractor-mode layer_norm --conv-pos 16 "
        "--encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128 --layer-norm-first "
        "--encoder-attention-heads 2 --num-negatives 2 --lr 0 --max-update 1 --disable-validation"
    )
    pipeline.train(data, encoder, audio, untrained)
    common = (
        f"{audio} --task audio_finetuning --labels ltr --arch wav2vec_ctc --criterion fused_ctc "
        f"--w2v-path {encoder}/checkpoint_last.pt --apply-mask --mask-prob 0.65 --zero-infinity "
        "--mask-channel-prob 0.5 --mask-channel-length 5 --activation-dropout 0.1 "
        "--feature-grad-mult 1 --lr 4e-3 --lr-scheduler polynomial_decay --warmup-updates 100 "
        "--validate-interval 100"
    )
    long = "--total-num-update 3000 --max-update 3000 --save-interval-updates 1600"
    pipeline.train(data, teacher, common, long)
    # From scratch, when CTC stops writing only blanks is a matter of luck.
    (halfway,) = teacher.glob("checkpoint_*_1600.pt")
    short = f"--w2v-path {halfway} --total-num-update 400 --max-update 400 --no-save"

    def job(folder: Path, own: str) -> float:
        return _nll(pipeline.train(data, folder, common, short, own))

    distill = f"distill --teacher-path {teacher}/checkpoint_last.pt"
    higher = ("rdrop --rdrop-alpha 0.3", distill.replace(" ", " --distill-alpha 0.5 ", 1))
    flags = _named("rdrop", distill, *higher)
    return _beside_no_term(each_seed(job, "ctc-terms", flags, seeds=3), "CTC")


def overfitting(multi30k: Path) -> str:
    corpus = read_corpus(multi30k, "de", "en")
    corpus["train"] = corpus["train"][:3000]
    data = pipeline.preprocess(corpus, WORK / "few", "--thresholdsrc 2 --thresholdtgt 2")
    references = [target for _, target in corpus["test"]]

    def job(folder: Path, own: str) -> tuple[float, float, float]:
        log = pipeline.train(data, folder, _SHORT, "--max-epoch 40 --validate-interval 2", own)
        return _nll(log, min), _nll(log), pipeline.bleu(pipeline.generate(data, folder), references)

    def spread(values: Sequence[float], digits: int) -> str:
        return f"{fmean(values):.{digits}f} ± {stdev(values):.{digits}f}"

    rows = [
        [label(flags), *map(spread, zip(*results, strict=True), (3, 3, 1))]
        for flags, results in each_seed(job, "overfitting", _named("r3f", "rdrop"), seeds=3).items()
    ]
    return table(["Term", "Lowest NLL", "Last NLL", "Test BLEU"], rows)

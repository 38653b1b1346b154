"""Minimum risk on a converged Multi30k model: how its defaults were chosen, and what it gains."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.report import table
from benchmarks.terms import NO_TERM, each_seed
from benchmarks.training import FUSED, SMALL_RUN, WORK
from examples.commands import read_records
from examples.translation import pipeline
from examples.translation.corpus import read_corpus

MODEL = f"{pipeline.transformer(1, 96, 192)} {SMALL_RUN} --dropout 0.1 --criterion {FUSED}"


def _subwords(multi30k: Path) -> Path:
    """With no unknown words, which minimum risk would learn to avoid for an easy gain."""
    from tokenizers import SentencePieceBPETokenizer

    corpus, tokeniser = read_corpus(multi30k, "de", "en"), SentencePieceBPETokenizer()
    texts = [text for pair in corpus["train"] for text in pair]
    tokeniser.train_from_iterator(texts, vocab_size=4000, show_progress=False)

    def split(text: str) -> str:
        return " ".join(tokeniser.encode(text).tokens)

    pieces = {name: [(split(x), split(y)) for x, y in pairs] for name, pairs in corpus.items()}
    return pipeline.preprocess(pieces, WORK / "subwords")


def converged(multi30k: Path) -> tuple[Path, Path]:
    """The data, and a checkpoint that is trained once."""
    folder = WORK / "converged"
    if not (folder / "model.pt").exists():
        decay = "--lr-scheduler polynomial_decay --total-num-update 12000 --max-update 12000"
        pipeline.train(_subwords(multi30k), folder, MODEL, decay, "--validate-interval 2")
        (folder / "checkpoint_last.pt").rename(folder / "model.pt")
    return WORK / "subwords" / "bin", folder / "model.pt"


def _fine_tune(multi30k: Path, flags: Sequence[str], split: str, updates: int, seeds: int) -> str:
    data, checkpoint = converged(multi30k)
    common = (
        f"{MODEL} --finetune-from-model {checkpoint} --lr 3e-4 --lr-scheduler polynomial_decay "
        f"--warmup-updates 10 --total-num-update {updates} --max-update {updates} --no-save "
        f"--report-generation bleu,chrf --generation-beam 4 --valid-subset {split} "
        "--ignore-unused-valid-subsets --max-tokens-valid 4096"
    )

    def job(folder: Path, own: str) -> list[float]:
        record = read_records(pipeline.train(data, folder, common, own), split)[-1]
        return [record[key] for key in ("chrf", "bleu", "nll_loss")]

    def spread(values: Sequence[float], digits: int) -> str:
        mean = f"{fmean(values):.{digits}f}"
        return f"{mean} ± {stdev(values):.{digits}f}" if seeds > 1 else mean

    rows = [
        [f"`{own}`", *map(spread, zip(*results, strict=True), (2, 2, 3))]
        for own, results in each_seed(job, "risk", flags, seeds).items()
    ]
    return table(["Flags", "chrF", "BLEU", "NLL (bits)"], rows)


def sweep(multi30k: Path) -> str:
    mrt = "--loss-terms mrt --mrt-alpha {} --mrt-samples {} --mrt-metric {}"
    flags = [
        NO_TERM,
        *(mrt.format(alpha, 8, "chrf") for alpha in (0.03, 0.1, 0.3, 1, 3)),
        *(f"{mrt.format(alpha, 8, 'chrf')} --loss-weights mrt=10" for alpha in (0.1, 0.3, 1)),
        *(mrt.format(1, samples, "chrf") for samples in (4, 16)),
        mrt.format(1, 8, "bleu"),
    ]
    return _fine_tune(multi30k, flags, "valid", updates=200, seeds=1)


def gain(multi30k: Path) -> str:
    return _fine_tune(multi30k, [NO_TERM, "--loss-terms mrt"], "test", updates=500, seeds=3)

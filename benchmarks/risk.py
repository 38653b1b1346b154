"""Minimum risk on a converged Multi30k model: how its defaults were chosen."""

from __future__ import annotations

from pathlib import Path

from benchmarks.report import table
from benchmarks.terms import NO_TERM, each_seed, label
from benchmarks.training import FUSED, SMALL_RUN, WORK
from examples.commands import read_records
from examples.translation import pipeline
from examples.translation.corpus import read_corpus

_MODEL = f"{pipeline.transformer(1, 96, 192)} {SMALL_RUN} --dropout 0.1 --criterion {FUSED}"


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


def _converged(multi30k: Path) -> tuple[Path, Path]:
    """The data, and a checkpoint that is trained once."""
    folder = WORK / "converged"
    if not (folder / "model.pt").exists():
        decay = "--lr-scheduler polynomial_decay --total-num-update 12000 --max-update 12000"
        pipeline.train(_subwords(multi30k), folder, _MODEL, decay, "--validate-interval 2")
        (folder / "checkpoint_last.pt").rename(folder / "model.pt")
    return WORK / "subwords" / "bin", folder / "model.pt"


def sweep(multi30k: Path) -> str:
    data, checkpoint = _converged(multi30k)
    common = (
        f"{_MODEL} --finetune-from-model {checkpoint} --lr 3e-4 --lr-scheduler polynomial_decay "
        "--warmup-updates 10 --total-num-update 200 --max-update 200 --no-save "
        "--report-generation bleu,chrf --generation-beam 4 "
        "--ignore-unused-valid-subsets --max-tokens-valid 4096"
    )

    def job(folder: Path, own: str) -> list[str]:
        record = read_records(pipeline.train(data, folder, common, own), "valid")[-1]
        return [f"{record[key]:.2f}" for key in ("chrf", "bleu")]

    changes = (
        *(f"--mrt-alpha {alpha}" for alpha in (0.3, 3)),
        *(f"--mrt-samples {samples}" for samples in (4, 16)),
        "--mrt-metric bleu",
        "--loss-weights mrt=10",
    )
    flags = [NO_TERM, "--loss-terms mrt", *(f"--loss-terms mrt {x}" for x in changes)]
    found = each_seed(job, "risk", flags, seeds=1)
    return table(["Term", "chrF", "BLEU"], ([label(own), *row] for own, (row,) in found.items()))

"""Whole sentences: scoring candidates, BLEU in validation, and `fairseq-ext score`."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.allocators import both_ways, keeps_freed_memory
from benchmarks.harness import Step, compare_both_ways
from benchmarks.report import OURS, ratio_table, table
from benchmarks.risk import MODEL, converged
from benchmarks.training import FUSED, STOCK, WORK
from benchmarks.updates import Updates
from benchmarks.usage import usage_of
from examples.commands import run
from examples.translation import pipeline
from examples.translation.corpus import read_corpus

_VOCABULARY, _SOURCES, _CANDIDATES = 32768, 32, 8


def _large_vocabulary(multi30k: Path, name: str, lines: int) -> Path:
    """The first `lines` of Multi30k, repeated if need be, with a dictionary that is filled up."""
    corpus, folder = read_corpus(multi30k, "de", "en"), WORK / name
    words = sorted({word for _, text in corpus["train"] for word in text.split()})
    words += [f"unused{number}" for number in range(_VOCABULARY - 4 - len(words))]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "words.txt").write_text("".join(f"{word} 1\n" for word in words), encoding="utf-8")
    corpus["test"] = (corpus["train"] * 10)[:lines]
    return pipeline.preprocess(corpus, folder, f"--tgtdict {folder}/words.txt")


def _candidate_steps(data: Path) -> dict[str, Step]:
    flags = f"{pipeline.transformer(1, 256, 512)} --cpu --criterion {FUSED} --batch-size 1"
    trainer = Updates(data, flags).trainer
    model, criterion = trainer.get_model(), trainer.criterion
    dataset = trainer.task.dataset("train")
    sample = dataset.collater([dataset[line] for line in range(_SOURCES)])
    others = dataset.collater([dataset[line] for line in range(_SOURCES * _CANDIDATES)])
    order = torch.randperm(len(others["id"]))
    target, given = others["target"][order], others["net_input"]["prev_output_tokens"][order]
    cost = torch.rand(_SOURCES, _CANDIDATES)

    def plain() -> Tensor:
        encoded = model.encoder.forward_torchscript(sample["net_input"])
        source = torch.arange(_SOURCES).repeat_interleave(_CANDIDATES)
        logits, _ = model.decoder(given, model.encoder.reorder_encoder_out(encoded, source))
        losses = F.cross_entropy(
            logits.flatten(0, 1), target.flatten(), ignore_index=1, reduction="none"
        )
        return -losses.view(*cost.shape, -1).sum(-1)

    def fused() -> Tensor:
        return criterion.sentence_log_probs(model, sample, target.unflatten(0, cost.shape))

    def step(log_probs: Callable[[], Tensor]) -> None:
        ((0.1 * log_probs()).softmax(1) * cost).sum().backward()
        model.zero_grad()

    return {OURS: partial(step, fused), "plain formula": partial(step, plain)}


def candidates(multi30k: Path) -> str:
    data = _large_vocabulary(multi30k, "candidates", 1)
    return ratio_table(compare_both_ways(partial(_candidate_steps, data)))


def _validation_steps(data: Path, checkpoint: Path) -> dict[str, Step]:
    def validation(flags: str) -> Step:
        trainer = Updates(data, MODEL, flags).trainer
        trainer.load_checkpoint(str(checkpoint), reset_optimizer=True, reset_meters=True)
        trainer.task.load_dataset("valid")
        batches = list(trainer.get_valid_iterator("valid").next_epoch_itr(shuffle=False))
        return lambda: list(map(trainer.valid_step, batches))

    stock = f"--criterion {STOCK} --eval-bleu --eval-bleu-remove-bpe sentencepiece"
    return {
        OURS: validation("--report-generation bleu"),
        "with chrF too": validation("--report-generation bleu,chrf"),
        "stock's `--eval-bleu`": validation(stock),
    }


def validation(multi30k: Path) -> str:
    return ratio_table(compare_both_ways(partial(_validation_steps, *converged(multi30k)), 3))


def _timed(program: str, *words: object) -> tuple[float, float]:
    start = time.perf_counter()
    _, usage = usage_of(partial(run, program, *words, log=WORK / "score" / "log"))
    return time.perf_counter() - start, usage.peak_megabytes


def _score_rows(checkpoint: Path, folders: dict[int, Path]) -> list[list[object]]:
    def ours(data: Path) -> tuple[float, float]:
        output = WORK / "score" / "scores.tsv"
        flags = "--split test --cpu --output"
        return _timed("fairseq-ext", "score", checkpoint, "--data", data, flags, output)

    (lines, data), *larger = folders.items()
    flags = "--gen-subset test --score-reference --cpu --num-workers 0"
    turns = [
        (ours(data), _timed("fairseq-generate", data, "--path", checkpoint, flags))
        for _ in range(2)
    ]
    own, stock = (min(results) for results in zip(*turns, strict=True))
    runs = [("`fairseq-ext score`", lines, own), ("`--score-reference`", lines, stock)]
    if not keeps_freed_memory():
        runs += [("`fairseq-ext score`", count, ours(folder)) for count, folder in larger]
    allocator = "kept" if keeps_freed_memory() else "default"
    return [
        [
            name,
            f"{count:,}",
            allocator,
            f"{peak:,.0f}",
            f"{peak / own[1]:.2f}",
            f"{seconds:.1f}",
            f"{seconds / own[0]:.2f}",
        ]
        for name, count, (seconds, peak) in runs
    ]


def score(multi30k: Path) -> str:
    folders = {x: _large_vocabulary(multi30k, f"lines-{x}", x) for x in (10_000, 100_000)}
    flags = f"{pipeline.transformer(2, 256, 1024)} --max-tokens 1024 --lr 1e-4 --max-update 1 --cpu"
    pipeline.train(folders[10_000], WORK / "score", flags, "--disable-validation")
    default, kept = both_ways(_score_rows, WORK / "score" / "checkpoint_last.pt", folders)
    header = ["Command", "Lines", "Allocator", "Peak MB", "× ours", "Seconds", "× ours"]
    return table(header, default + kept)

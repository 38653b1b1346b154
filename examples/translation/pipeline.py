"""Preprocess, train and generate, each through the stock command."""

from __future__ import annotations

import shutil
from pathlib import Path

from examples.commands import USER_DIR, run, show_progress
from examples.translation.corpus import Corpus


def transformer(layers: int = 2, dim: int = 128, ffn: int = 256) -> str:
    sides = (
        f"--{side}-layers {layers} --{side}-embed-dim {dim} --{side}-ffn-embed-dim {ffn} "
        f"--{side}-attention-heads 4"
        for side in ("encoder", "decoder")
    )
    return f"--arch transformer {' '.join(sides)}"


def preprocess(corpus: Corpus, work: Path, options: str = "") -> Path:
    """Binarise `corpus` into a folder inside `work`, and return that folder."""
    text, binary = work / "text", work / "bin"
    text.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(binary, ignore_errors=True)
    prefixes: list[object] = []
    for split, pairs in corpus.items():
        for side, sentences in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
            (text / f"{split}.{side}").write_text("\n".join(sentences) + "\n", encoding="utf-8")
        prefixes += [f"--{split}pref", text / split]
    common = ("-s src -t tgt --workers 2 --destdir", binary)
    run("fairseq-preprocess", *common, *prefixes, options, log=work / "preprocess.log")
    return binary


def train(data: Path | None, save_dir: Path, *options: object) -> str:
    """Train from the beginning, and return the log. fairseq's dummy tasks take no `data`."""
    shutil.rmtree(save_dir, ignore_errors=True)
    return run(
        "fairseq-train",
        *(data or "", "--user-dir", USER_DIR, "--save-dir", save_dir),
        "--optimizer fused_adam --adam-betas '(0.9, 0.98)' --clip-norm 1 --num-workers 0",
        "--distributed-world-size 1 --no-epoch-checkpoints --log-format json",
        *options,
        log=save_dir / "train.log",
        on_record=show_progress("loss", "nll_loss", "symm_kl", "wps"),
    )


def generate(data: Path, save_dir: Path, beam: int = 4) -> list[str]:
    """The model's output for the test split, in the split's order."""
    log = run(
        "fairseq-generate",
        *(data, "--path", save_dir / "checkpoint_last.pt", "--beam", beam),
        "--max-tokens 4096 --max-len-a 1.5 --max-len-b 10 --num-workers 0",
        "--distributed-world-size 1 --log-format none",
        log=save_dir / "generate.log",
    )
    lines = [line.split("\t") for line in log.split("\n") if line.startswith("H-")]
    return [fields[2] for fields in sorted(lines, key=lambda fields: int(fields[0][2:]))]


def bleu(hypotheses: list[str], references: list[str]) -> float:
    """sacreBLEU with its default tokeniser."""
    import sacrebleu

    return sacrebleu.corpus_bleu(hypotheses, [references], force=True).score

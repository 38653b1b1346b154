"""The commands that suit a prepared folder."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any

from ...files import InputError
from ...files.manifest import read_manifest
from ..commands import NEXT_LINE, USER_DIR

_FROM_SCRATCH = (
    "--arch roberta --encoder-layers 1 --encoder-embed-dim 128 --encoder-ffn-embed-dim 256 "
    "--encoder-attention-heads 4 --max-positions 256 --attention-dropout 0"
)


class Base:
    """A folder from `import-hf`."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder, "pretrained")
        if not manifest:
            raise InputError(
                f"--pretrained needs a folder made by `fairseq-ext import-hf`, got {folder}"
            )
        self.folder, self.is_bart = folder.resolve(), manifest.get("family") == "bart"
        self.max_positions: int = manifest["max_positions"]
        weights = ["--finetune-from-model", str(self.folder / "model.pt")]
        self.flags = shlex.join(manifest["architecture"] + weights)


def _training(data: Path, lines: list[str], rate: float, batch: int, updates: int) -> str:
    # A small table needs more epochs to get enough updates.
    updates = max(200, updates)
    return NEXT_LINE.join(
        [
            shlex.join(["fairseq-train", str(data), *USER_DIR]),
            *lines,
            f"--optimizer fused_adam --lr {rate} --lr-scheduler polynomial_decay --clip-norm 1 "
            f"--batch-size {batch}",
            f"--warmup-updates {updates // 16} --total-num-update {updates} --max-update {updates}",
            shlex.join(["--no-epoch-checkpoints", "--save-dir", f"{data}-checkpoints"]),
        ]
    )


def _updates(manifest: dict[str, Any], batch: int, epochs: int) -> int:
    return epochs * math.ceil(manifest["rows"]["train"] / batch)


def classification_command(data: Path, manifest: dict[str, Any], base: Base | None) -> str:
    if base is None:
        model, rate, batch, epochs = _FROM_SCRATCH, 2e-3, 32, 10
    else:
        model = f"{base.flags} --max-positions {base.max_positions}"
        model += " --add-prev-output-tokens" if base.is_bart else ""
        rate, batch, epochs = 2e-5, 16, 5
    if (labels := manifest["labels"]) is None:
        task, best = "--regression-target --num-classes 1", "pearson"
    else:
        task, best = f"--num-classes {len(labels)}", "f1_macro"
    lines = [
        f"--task sentence_prediction --criterion sentence_prediction_r3f {task}",
        "--init-token 0 --separator-token 2 --shorten-method truncate",
        model,
        f"--best-checkpoint-metric {best} --maximize-best-checkpoint-metric",
    ]
    return _training(data, lines, rate, batch, _updates(manifest, batch, epochs))


def seq2seq_command(data: Path, manifest: dict[str, Any], base: Base) -> str:
    lines = [
        "--task translation --source-lang source --target-lang target",
        "--criterion label_smoothed_cross_entropy_r3f --label-smoothing 0.1",
        base.flags,
    ]
    return _training(data, lines, 3e-5, 8, _updates(manifest, 8, 3))


def generation_command(data: Path, manifest: dict[str, Any]) -> str:
    """One line of plain text for each row, in the table's order."""
    search, split = manifest["generation"], "test" if "test" in manifest["rows"] else "valid"
    checkpoint = f"{data}-checkpoints/checkpoint_best.pt"
    bpe = ["--gpt2-encoder-json", f"{data}/encoder.json", "--gpt2-vocab-bpe", f"{data}/vocab.bpe"]
    return NEXT_LINE.join(
        [
            shlex.join(["fairseq-generate", str(data), *USER_DIR]),
            shlex.join(["--path", checkpoint, "--gen-subset", split]),
            # The prefix is the <s> that every target starts with.
            f"--batch-size 8 --prefix-size 1 --beam {search['num_beams']} --no-repeat-ngram-size "
            f"{search['no_repeat_ngram_size']} --max-len-b {search['max_length'] - 2}",
            shlex.join(["--bpe", "gpt2", *bpe]),
            "| grep -a '^D-' | sort -k1.3n | cut -f3-",
        ]
    )

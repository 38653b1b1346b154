"""The `fairseq-train` command that suits a prepared folder."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any

_FROM_SCRATCH = (
    "--arch roberta --encoder-layers 1 --encoder-embed-dim 128 --encoder-ffn-embed-dim 256 "
    "--encoder-attention-heads 4 --max-positions 256 --attention-dropout 0"
)


def training_command(
    data: Path, manifest: dict[str, Any], pretrained: tuple[Path, Any] | None
) -> str:
    labels = manifest["labels"]
    if pretrained is None:
        model, rate, batch, epochs = _FROM_SCRATCH, 2e-3, 32, 10
    else:
        folder, recorded = pretrained
        weights = ["--finetune-from-model", str(folder / "model.pt")]
        model = (
            f"{shlex.join(recorded['architecture'] + weights)} --max-positions "
            f"{recorded['max_positions']}"
        )
        rate, batch, epochs = 2e-5, 16, 5
    # A small table needs more epochs to get enough updates.
    updates = max(200, epochs * math.ceil(manifest["rows"]["train"] / batch))
    if labels is None:
        task, best = "--regression-target --num-classes 1", "pearson"
    else:
        task, best = f"--num-classes {len(labels)}", "f1_macro"
    lines = [
        shlex.join(["fairseq-train", str(data), "--user-dir", str(Path(__file__).parents[1])]),
        f"--task sentence_prediction --criterion sentence_prediction_r3f {task}",
        "--init-token 0 --separator-token 2 --shorten-method truncate",
        model,
        f"--optimizer adam --lr {rate} --lr-scheduler polynomial_decay --clip-norm 1 "
        f"--batch-size {batch}",
        f"--warmup-updates {updates // 16} --total-num-update {updates} --max-update {updates}",
        f"--best-checkpoint-metric {best} --maximize-best-checkpoint-metric",
        shlex.join(["--no-epoch-checkpoints", "--save-dir", f"{data}-checkpoints"]),
    ]
    return " \\\n    ".join(lines)

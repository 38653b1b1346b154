"""The model that a recogniser starts from, and the command that trains it."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import NamedTuple

import torch
from fairseq import tasks

from ...adapters.model import Trained, class_names_of, framing
from ...compat.older import ctc_task
from ...files import InputError
from ..commands import NEXT_LINE, USER_DIR
from ..conversion.importing import parsed_config, save_checkpoint

_UNTRAINED = (
    "--task audio_pretraining --criterion wav2vec --arch wav2vec2 --normalize --layer-norm-first "
    "--extractor-mode layer_norm --conv-feature-layers [(64,10,5)]+[(64,3,2)]*4+[(128,2,2)]*2 "
    "--encoder-layers 4 --encoder-embed-dim 192 --encoder-ffn-embed-dim 768 "
    "--encoder-attention-heads 4 --conv-pos 32"
)
_BATCH_SECONDS = 40
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 30, 500, 100_000


class Start(NamedTuple):
    checkpoint: Path
    rate: int
    normalize: bool
    framing: tuple[int, int]
    is_hubert: bool = False
    letters: tuple[str, ...] = ()
    """Those of its CTC head, in their order. Empty if it has none that can be kept."""
    is_trained: bool = True

    def frames(self, samples: int) -> int:
        width, hop = self.framing
        return max(0, (samples - width) // hop + 1)


def pretrained_start(path: Path) -> Start:
    """From a checkpoint, or a folder from `import-hf`."""
    checkpoint = (path / "model.pt" if path.is_dir() else path).resolve()
    if not checkpoint.is_file():
        raise InputError(
            "--pretrained needs a folder made by `fairseq-ext import-hf`, or a checkpoint of "
            f"wav2vec 2.0 or HuBERT, got {path}"
        )
    trained = Trained(checkpoint, None)
    task, model = trained.task, trained.model
    if not hasattr(trained.cfg.task, "sample_rate") or framing(model) == (1, 1):
        raise InputError(
            f"{path} is a {type(model).__name__}; for recordings, give a wav2vec 2.0 or a HuBERT"
        )
    has_head = hasattr(model, "w2v_encoder") and not hasattr(model, "decoder")
    units = task.target_dictionary.symbols[task.target_dictionary.nspecial :] if has_head else ()
    return Start(
        checkpoint,
        task.cfg.sample_rate,
        task.cfg.normalize,
        framing(model),
        is_hubert=not {"HubertModel", "HubertCtc"}.isdisjoint(class_names_of(model)),
        letters=tuple(units) if "|" in units else (),
    )


def untrained_start(folder: Path, final: Path) -> Start:
    """fairseq builds a recogniser only on an encoder's checkpoint, so a small one is written."""
    cfg = parsed_config(final, _UNTRAINED)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = tasks.setup_task(cfg.task).build_model(cfg.model)
    save_checkpoint(folder, cfg, model, "Wav2vecCriterion")
    return Start(final / "model.pt", cfg.task.sample_rate, True, framing(model), is_trained=False)


def ctc_command(data: str, save_dir: str, start: Start, samples: int, longest: int = 0) -> str:
    """`data` and `save_dir` are as a shell takes them. `samples` are those of an epoch."""
    batch = max(longest, _BATCH_SECONDS * start.rate)
    per_epoch = math.ceil(samples / batch)
    tenth = min(max(_EPOCHS * per_epoch, _FEWEST_UPDATES), _MOST_UPDATES) // 10
    if start.is_hubert:
        task = "hubert_pretraining --labels \"['ltr']\" --fine-tuning --single-target --pad-audio"
    else:
        task = f"{ctc_task()} --labels ltr"
    path, arch = shlex.quote(str(start.checkpoint)), "hubert" if start.is_hubert else "wav2vec"
    if not start.is_trained:
        model, rate = "--feature-grad-mult 1 --mask-prob 0.1", 1e-3
    elif start.letters:
        model, rate = f"--finetune-from-model {path} --mask-prob 0.3", 1e-4
    else:
        model, rate = f"--freeze-finetune-updates {tenth} --mask-prob 0.3", 1e-4
    # A small corpus would spend its time on writing checkpoints.
    interval = math.ceil(100 / per_epoch)
    return NEXT_LINE.join(
        [
            f"fairseq-train {data} {shlex.join(USER_DIR)}",
            f"--task {task} --sample-rate {start.rate}"
            + (" --normalize" if start.normalize else ""),
            f"--arch {arch}_ctc --w2v-path {path}",
            f"{model} --apply-mask --activation-dropout 0.1",
            "--criterion fused_ctc --zero-infinity --sentence-avg --best-checkpoint-metric wer",
            f"--optimizer fused_adam --adam-betas '(0.9, 0.98)' --lr {rate}",
            f"--lr-scheduler tri_stage --warmup-steps {tenth} --hold-steps {4 * tenth}",
            f"--decay-steps {5 * tenth}",
            f"--max-update {10 * tenth} --max-tokens {batch} --required-batch-size-multiple 1",
            f"--validate-interval {interval} --save-interval {interval} --no-epoch-checkpoints",
            f"--save-dir {save_dir}",
        ]
    )

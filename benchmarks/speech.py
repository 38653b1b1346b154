"""HuBERT's and wav2vec 2.0's heads and whole updates, beside stock's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.counter import count
from benchmarks.harness import Step, compare_both_ways
from benchmarks.report import OURS, ratio_table, table
from benchmarks.updates import Updates

RATE, HOP, CLASSES, TEMPERATURE = 16000, 320, 504, 0.1


class Batch(NamedTuple):
    utterances: int
    samples: int
    dim: int
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def rows(self, *shape: int) -> Tensor:
        how: Any = {"dtype": self.dtype, "device": self.device, "requires_grad": True}
        return torch.randn(*shape, self.dim, **how)


def _loss(logits: Tensor) -> Tensor:
    target = logits.new_zeros(len(logits), dtype=torch.long)
    return F.cross_entropy(logits.float(), target, reduction="sum")


def hubert_head(batch: Batch, fused: bool) -> Step:
    """55% of the frames are masked. As in the recipes, the others are scored with no gradient."""
    from fairseq.models.hubert import HubertModel

    from fairseq_ext.adapters.speech.hubert import hubert_logits

    frames, model = (
        batch.utterances * (batch.samples // HOP),
        SimpleNamespace(logit_temp=TEMPERATURE),
    )
    parts = [batch.rows(round(share * frames)) for share in (0.55, 0.45)]
    labels = [torch.randint(CLASSES, (len(x),), device=batch.device) for x in parts]
    classes = batch.rows(CLASSES)

    def logits(x: Tensor, target: Tensor) -> Tensor:
        positives = classes.index_select(0, target)
        if fused:
            return hubert_logits(x, positives, classes, TEMPERATURE)
        return HubertModel.compute_nce(model, x, positives, classes[:, None].expand(-1, len(x), -1))

    def step() -> object:
        masked, _ = (_loss(logits(*pair)) for pair in zip(parts, labels, strict=True))
        return torch.autograd.grad(masked, [parts[0], classes])

    return step


def wav2vec_head(batch: Batch, fused: bool) -> Step:
    """49% of the frames are masked, and each gets 100 negatives."""
    from fairseq.models.wav2vec import Wav2Vec2Model

    from fairseq_ext.adapters.speech.wav2vec import StandIns

    model: Any = SimpleNamespace(logit_temp=TEMPERATURE, n_negatives=100, cross_sample_negatives=0)
    for name in ("sample_negatives", "compute_preds"):
        setattr(model, name, MethodType(getattr(Wav2Vec2Model, name), model))
    checked: Any = SimpleNamespace(checked=True, fused=True)
    head = StandIns(checked, model) if fused else model
    x, y = (batch.rows(batch.utterances, round(0.49 * batch.samples / HOP)) for _ in range(2))

    def step() -> object:
        logits = head.compute_preds(x, y, head.sample_negatives(y, y.shape[1])[0])
        return torch.autograd.grad(_loss(logits.transpose(0, 2).flatten(0, 1)), [x, y])

    return step


def _write_clips(folder: Path) -> None:
    import soundfile

    generator, clips = np.random.default_rng(0), 12
    soundfile.write(folder / "clip.wav", generator.uniform(-0.5, 0.5, 10 * RATE), RATE)
    (folder / "train.tsv").write_text(f"{folder}\n" + f"clip.wav\t{10 * RATE}\n" * clips)
    labels = " ".join(map(str, generator.integers(500, size=10 * RATE // HOP)))
    (folder / "train.km").write_text(f"{labels}\n" * clips)
    (folder / "dict.km.txt").write_text("".join(f"{n} 1\n" for n in range(500)))


_FUSED = {OURS: True, "stock fairseq": False}


def _heads(head: Callable[[Batch, bool], Step]) -> dict[str, Step]:
    return {label: head(Batch(1, 10 * RATE, 256), fused) for label, fused in _FUSED.items()}


def _updates(name: str, folder: Path, flags: str) -> dict[str, Step]:
    common = f"{flags} --final-dim 256 --feature-grad-mult 0.1 --batch-size 1 --data-buffer-size 0"
    return {
        label: Updates(folder, common, "--cpu --criterion", "fused_" * fused + name)
        for label, fused in _FUSED.items()
    }


def _both(name: str, head: Callable[[Batch, bool], Step], flags: str) -> str:
    alone = ratio_table(compare_both_ways(partial(_heads, head)), "Milliseconds")
    with TemporaryDirectory() as folder:
        _write_clips(Path(folder))
        whole = ratio_table(compare_both_ways(partial(_updates, name, Path(folder), flags), 7))
    tables = {"The head": alone, "A whole update": whole}
    return "\n\n".join(text.replace("Contender", title) for title, text in tables.items())


def hubert() -> str:
    flags = (
        "--task hubert_pretraining --labels \"['km']\" --label-rate 50 --max-sample-size 250000 "
        "--arch hubert --mask-prob 0.8 --untie-final-proj --loss-weights [10]"
    )
    return _both("hubert", hubert_head, flags)


def wav2vec() -> str:
    flags = (
        "--task audio_pretraining --arch wav2vec2 --quantize-targets --infonce "
        "--loss-weights [0.1,10]"
    )
    return _both("wav2vec", wav2vec_head, flags)


def counts() -> str:
    on_meta = partial(Batch, dtype=torch.float16, device="meta")
    recipes = {
        "HuBERT base": (hubert_head, on_meta(5, 250000, 256)),
        "HuBERT large": (hubert_head, on_meta(3, 250000, 768)),
        "wav2vec 2.0 base": (wav2vec_head, on_meta(5, 250000, 256)),
        "wav2vec 2.0 large": (wav2vec_head, on_meta(3, 320000, 768)),
    }
    rows = []
    for name, (head, batch) in recipes.items():
        stock, ours = (count(partial(head, batch, fused)) for fused in (False, True))
        rows += [
            [
                f"{name}, {label}",
                f"{cost.bytes / 2**20:,.0f}",
                cost.launches,
                cost.host_waits,
                f"{cost.peak_bytes / 2**20:,.0f}",
                f"{1000 * cost.modelled_seconds:.2f}",
            ]
            for label, cost in (("stock", stock), (OURS, ours))
        ]
    return table(
        ["Head, fp16", "MB moved", "Launches", "Host waits", "Extra MB", "Modelled ms"], rows
    )

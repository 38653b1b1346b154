"""A whole update of HuBERT base, beside stock's."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import Step, compare_both_ways
from benchmarks.report import OURS, ratio_table
from benchmarks.updates import Updates

RATE, HOP = 16000, 320


def _write_clips(folder: Path) -> None:
    import soundfile

    generator, clips = np.random.default_rng(0), 12
    soundfile.write(folder / "clip.wav", generator.uniform(-0.5, 0.5, 10 * RATE), RATE)
    (folder / "train.tsv").write_text(f"{folder}\n" + f"clip.wav\t{10 * RATE}\n" * clips)
    labels = " ".join(map(str, generator.integers(500, size=10 * RATE // HOP)))
    (folder / "train.km").write_text(f"{labels}\n" * clips)
    (folder / "dict.km.txt").write_text("".join(f"{n} 1\n" for n in range(500)))


def _updates(folder: Path) -> dict[str, Step]:
    flags = (
        "--task hubert_pretraining --labels \"['km']\" --label-rate 50 --max-sample-size 250000 "
        "--arch hubert --mask-prob 0.8 --untie-final-proj --loss-weights [10] --final-dim 256 "
        "--feature-grad-mult 0.1 --batch-size 1 --data-buffer-size 0 --cpu"
    )
    names = {OURS: "fused_hubert", "stock fairseq": "hubert"}
    return {label: Updates(folder, flags, "--criterion", name) for label, name in names.items()}


def hubert() -> str:
    with TemporaryDirectory() as folder:
        _write_clips(Path(folder))
        results = compare_both_ways(partial(_updates, Path(folder)), 7)
    return ratio_table(results).replace("Contender", "HuBERT")

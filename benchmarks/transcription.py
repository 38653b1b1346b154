"""`fairseq-ext transcribe` by the length of a recording. The model is downloaded on first use."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.conversion import imported
from benchmarks.report import table
from benchmarks.usage import usage_of
from examples.commands import run

MODEL, RATE = "facebook/wav2vec2-base-960h", 44100


def _write_noise(path: Path, minutes: int) -> None:
    import soundfile

    generator = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", RATE, channels=2) as file:
        for _ in range(minutes):
            file.write(generator.uniform(-0.1, 0.1, (60 * RATE, 2)))


def by_length() -> str:
    checkpoint, rows = imported(MODEL) / "model.pt", []
    with TemporaryDirectory() as folder:
        clip, output, log = (Path(folder, name) for name in ("clip.wav", "out.tsv", "log"))
        words = ("transcribe", checkpoint, "--input", clip, "--output", output, "--cpu")
        for minutes in (1, 10, 60):
            _write_noise(clip, minutes)
            _, (seconds, megabytes) = usage_of(partial(run, "fairseq-ext", *words, log=log))
            rows.append(
                [minutes, f"{megabytes:,.0f}", f"{seconds:,.0f}", f"{seconds / minutes:.1f}"]
            )
    return table(["Minutes", "Peak MB", "CPU seconds", "Per minute"], rows)

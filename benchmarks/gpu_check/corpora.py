"""Made-up text and speech, in the files that fairseq's tasks read."""

from __future__ import annotations

import wave
from collections.abc import Iterable
from pathlib import Path

import numpy as np

RATE, FRAMES_PER_SECOND = 16000, 50


def _write_lines(path: Path, lines: Iterable[Iterable[object]]) -> None:
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))


def _write_units(dictionary: Path, text: Path, size: int, shape: tuple[int, int]) -> None:
    """By Zipf's law, so that a few updates have something to learn."""
    weights = 1 / np.arange(1, size + 1)
    _write_lines(dictionary, ((unit, 1) for unit in range(size)))
    _write_lines(text, np.random.default_rng(0).choice(size, shape, p=weights / weights.sum()))


def write_text(folder: Path, words: int, lines: int, length: int) -> None:
    """Each target is its source."""
    for side in ("src", "tgt"):
        names = folder / f"dict.{side}.txt", folder / f"train.src-tgt.{side}"
        _write_units(*names, words, (lines, length))


def write_speech(folder: Path, words: int, clips: int, seconds: int) -> None:
    """One clip of noise, many times, with cluster labels in `km` and transcripts in `wrd`."""
    with wave.open(str(folder / "clip.wav"), "wb") as clip:
        clip.setparams((1, 2, RATE, 0, "NONE", ""))
        noise = np.random.default_rng(0).integers(-9000, 9000, seconds * RATE)
        clip.writeframes(noise.astype("<i2").tobytes())
    (folder / "train.tsv").write_text(f"{folder}\n" + f"clip.wav\t{seconds * RATE}\n" * clips)
    for name, size, rate in (("km", 500, FRAMES_PER_SECOND), ("wrd", words, 3)):
        names = folder / f"dict.{name}.txt", folder / f"train.{name}"
        _write_units(*names, size, (clips, rate * seconds))

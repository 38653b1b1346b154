"""A stand-in for a speech corpus: text in which each letter sounds as a noisy chord."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

RATE = 4000
_UNITS = f"{string.ascii_lowercase}|"
_WORDS = 5


def _sound(units: str, generator: np.random.Generator) -> np.ndarray:
    pitch, parts = generator.uniform(0.96, 1.04), []
    for unit in units:
        low, high = divmod(_UNITS.index(unit), 6)
        time = np.arange(int(RATE * generator.uniform(0.06, 0.11))) / RATE
        chord = sum(
            np.sin(2 * np.pi * pitch * hertz * time)
            for hertz in (200 + 130 * low, 950 + 170 * high)
        )
        parts.append(chord * np.hanning(len(time)))
    clean = np.concatenate(parts)
    return 0.1 * (clean + generator.normal(0, 1.4, len(clean)))


def write_tones(sentences: Mapping[str, Sequence[str]], folder: Path) -> Path:
    """Manifests, labels and a dictionary for the first words of each split's sentences."""
    import soundfile

    folder, generator = folder.resolve(), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dict.ltr.txt").write_text("".join(f"{unit} 1\n" for unit in _UNITS))
    for split, lines in sentences.items():
        manifest, labels = [str(folder)], []
        for number, line in enumerate(lines):
            units = "".join(f"{word}|" for word in re.findall("[a-z]+", line)[:_WORDS])
            samples = _sound(units, generator)
            soundfile.write(folder / f"{split}-{number}.wav", samples, RATE)
            manifest.append(f"{split}-{number}.wav\t{len(samples)}")
            labels.append(" ".join(units))
        for suffix, rows in (("tsv", manifest), ("ltr", labels)):
            (folder / f"{split}.{suffix}").write_text("\n".join(rows) + "\n")
    return folder

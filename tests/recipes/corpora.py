"""Tiny data for the recipes that the shared fixtures do not cover."""

import shutil

import numpy as np
import soundfile


def write_audio(folder):
    """Half-second noises, with transcripts in letters and HuBERT's frame labels."""
    folder.mkdir()
    generator = np.random.default_rng(0)
    for name, symbols in (("ltr", "ABC|"), ("km", "0123"), ("more", "012345")):
        (folder / f"dict.{name}.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols))
    spare = "".join(f"{number} 1\n" for number in range(1000))
    (folder / "dict.big.txt").write_text((folder / "dict.ltr.txt").read_text() + spare)
    for split in ("train", "valid", "test"):
        lines = {"tsv": [str(folder)], "ltr": [], "km": [], "more": []}
        for number in range(6):
            samples, name = 8000 + 320 * number, f"{number}{split}.wav"
            soundfile.write(folder / name, generator.uniform(-0.5, 0.5, samples), 16000)
            lines["tsv"].append(f"{name}\t{samples}")
            lines["ltr"].append(" ".join(generator.choice(list("ABC"), 2 + number % 3)) + " |")
            lines["km"].append(" ".join(generator.choice(list("0123"), samples // 320)))
            lines["more"].append(" ".join(generator.choice(list("012345"), samples // 320)))
        for suffix, rows in {**lines, "big": lines["ltr"]}.items():
            (folder / f"{split}.{suffix}").write_text("\n".join(rows) + "\n")
    return folder


def write_languages(monolingual, folder):
    """A folder for each of two languages."""
    for language in ("aa", "bb"):
        shutil.copytree(monolingual, folder / language)
    shutil.copy(monolingual / "dict.txt", folder)
    return folder

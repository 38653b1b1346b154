"""From a table's row to a file that fairseq can read, or to the reason why there is none."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...files import InputError
from ..files.audio import BadClip, Clip, Recording, write_flac
from .start import Start

_ROWS_TO_FIND_THE_FOLDER = 200


def locate(root: Path, name: str) -> Path:
    """The table's reader composes accents, which a file from macOS has apart."""
    plain = name.replace("\\", "/")
    paths = [root / x for x in (name, plain, unicodedata.normalize("NFD", plain))]
    return next(filter(_exists, paths), paths[0])


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a transcript, which is too long for a name
        return False


def find_root(table: Path, names: Sequence[str], given: Path | None) -> Path:
    """Common Voice keeps its files in `clips`, beside its tables."""
    roots = [given] if given else [table.parent, table.parent / "clips", Path()]
    some = names[:: len(names) // _ROWS_TO_FIND_THE_FOLDER + 1]
    found = [sum(_exists(locate(root, name)) for name in some) for root in roots]
    if not any(found):
        raise InputError(
            f"the clips of {table}, such as {names[0][:200]!r}, are not in "
            f"{' or '.join(dict.fromkeys(str(root.absolute()) for root in roots))}; give their "
            "folder as --audio-root, or check --audio-column"
        )
    return roots[found.index(max(found))].absolute()


def _frames_needed(labels: str) -> int:
    """CTC needs a blank between two letters that are the same."""
    units = labels.split()
    return len(units) + sum(first == second for first, second in pairwise(units))


def _read(recording: Recording, path: Path, rate: int, max_seconds: float) -> np.ndarray:
    blocks, count = [np.zeros(0, np.float32)], 0
    for block in recording:
        blocks.append(block)
        if (count := count + len(block)) > max_seconds * rate:
            raise BadClip(
                f"{path} is longer than {max_seconds:g} s; split it, or raise --max-seconds"
            )
    if recording.doubt:
        raise BadClip(f"{path} seems to be cut short or damaged; copy it again")
    return np.concatenate(blocks)


def fit_clip(
    path: Path, labels: str, start: Start, max_seconds: float | None, folder: Path, stem: str
) -> tuple[str, int]:
    """Its name in a manifest whose root is `folder`, and its length. It may become `stem`.

    With no `max_seconds` it is only to be transcribed, and so may have any length.
    """
    if not labels:
        raise BadClip(f"{path} has no words in its transcript")
    recording = Recording(Clip(path.name, path), start.rate)
    samples = _read(recording, path, start.rate, max_seconds or np.inf)
    frames, needed = start.frames(len(samples)), _frames_needed(labels) if max_seconds else 1
    if frames < needed:
        raise BadClip(
            f"{path} is too short for its transcript: {len(samples) / start.rate:.2f} s make "
            f"{frames} frames, and it needs {needed}"
        )
    # fairseq takes any other suffix for a part of an archive, and its manifest has no escapes.
    if recording.is_unchanged and path.suffix in (".wav", ".flac") and str(path).isprintable():
        return str(path), len(samples)
    name = f"{stem}-{re.sub('[^A-Za-z0-9_-]+', '_', path.stem)[:100]}.flac"
    write_flac(folder / name, samples, start.rate)
    return name, len(samples)

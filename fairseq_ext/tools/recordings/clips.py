"""From a table's row to a file that fairseq can read, or to the reason why there is none."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...files import InputError
from ..files.audio import SUFFIXES, BadClip, Clip, Recording, fairseq_reads, write_flac
from .start import Start

_ROWS_TO_FIND_THE_FOLDER = 200
# Where Common Voice, LJSpeech and others keep their clips, beside their tables.
_USUAL_FOLDERS = ("clips", "wavs", "wav", "audio")


class Root:
    """The folder that a table's clips are named from."""

    def __init__(self, path: Path) -> None:
        self.path, self._by_stem = path.absolute(), cache(_by_stem)

    def locate(self, name: str) -> Path:
        """The table's reader composes accents, which a file from macOS has apart."""
        plain = name.replace("\\", "/")
        paths = [self.path / x for x in (name, plain, unicodedata.normalize("NFD", plain))]
        with_suffix = (self._by_stem(path.parent).get(path.name) for path in paths)
        return next(filter(_exists, paths), None) or next(filter(None, with_suffix), paths[0])


def _by_stem(folder: Path) -> dict[str, Path]:
    """Its recordings. Of one that is there in several formats, the first in `SUFFIXES`."""
    paths = []
    with suppress(OSError):
        paths = [path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES]
    paths.sort(key=lambda path: (SUFFIXES.index(path.suffix.lower()), path.name), reverse=True)
    return {path.stem: path for path in paths}


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a transcript, which is too long for a name
        return False


def find_root(table: Path, names: Sequence[str], given: Path | None) -> Root:
    beside = [table.parent / name for name in _USUAL_FOLDERS if (table.parent / name).is_dir()]
    roots = [Root(path) for path in ([given] if given else [table.parent, *beside, Path()])]
    some = names[:: len(names) // _ROWS_TO_FIND_THE_FOLDER + 1]
    found = [sum(_exists(root.locate(name)) for name in some) for root in roots]
    if not any(found):
        raise InputError(
            f"the clips of {table}, such as {names[0][:200]!r}, are not in "
            f"{' or '.join(dict.fromkeys(str(root.path) for root in roots))}; give their "
            "folder as --audio-root, or check --audio-column"
        )
    return roots[found.index(max(found))]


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
    if recording.is_plain and fairseq_reads(path, samples):
        return str(path), len(samples)
    name = f"{stem}-{re.sub('[^A-Za-z0-9_-]+', '_', path.stem)[:100]}.flac"
    write_flac(folder / name, samples, start.rate)
    return name, len(samples)

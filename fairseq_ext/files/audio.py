"""Audio files, as fairseq's manifest or a folder lists them."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import InputError
from .text import TextFile

# The last ones cannot be read, which a message should say rather than that they are skipped.
_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".sph", ".m4a", ".aac")
_IN_A_ZIP = re.compile(r"(.*\.zip):(\d+):(\d+)")


class Clip(NamedTuple):
    name: str
    """As the manifest has it, or its path within the folder."""
    path: Path


def _of_folder(folder: Path) -> list[Clip]:
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    clips = (Clip(path.relative_to(folder).as_posix(), path) for path in paths if not path.is_dir())
    # Hidden ones are what macOS and editors leave behind.
    return sorted(clip for clip in clips if "/." not in f"/{clip.name}")


def _of_manifest(manifest: TextFile) -> Iterator[Clip]:
    lines = ((number, line.strip()) for number, line in enumerate(manifest, 1))
    root = next(lines, (1, ""))[1]
    if "\t" in root or not Path(root).is_dir():
        raise manifest.error(
            1,
            f"{root[:200]!r} is not a folder; a manifest starts with the folder of its audio, and "
            "then has each file's name, a tab and its length",
        )
    for _, line in lines:
        if name := line.partition("\t")[0]:
            yield Clip(name, Path(root, name))


def list_clips(source: Path, encoding: str | None = None) -> list[Clip]:
    """Those of a manifest, in its order, or of a folder and its subfolders, by name."""
    if source.suffix.lower() in _SUFFIXES and source.is_file():
        return [Clip(source.name, source)]
    clips = _of_folder(source) if source.is_dir() else [*_of_manifest(TextFile(source, encoding))]
    if not clips:
        raise InputError(f"{source} has no audio files; give a manifest or a folder of WAV or FLAC")
    return clips


def _bytes_of(path: Path) -> io.BufferedIOBase:
    if not (member := _IN_A_ZIP.fullmatch(str(path))):
        return path.open("rb")
    with open(member[1], "rb") as archive:
        archive.seek(int(member[2]))
        return io.BytesIO(archive.read(int(member[3])))


def read_clip(path: Path, rate: int, max_seconds: float) -> np.ndarray:
    """Its samples, between -1 and 1."""
    try:
        import soundfile
    except ImportError:
        raise InputError("reading audio needs a package; run: pip install soundfile") from None
    convert = f"convert it, as with ffmpeg -i FILE -ac 1 -ar {rate} NEW.wav"
    try:
        with _bytes_of(path) as file, soundfile.SoundFile(file) as sound:
            if sound.samplerate != rate:
                raise InputError(
                    f"{path} is at {sound.samplerate} Hz and the model needs {rate}; {convert}"
                )
            if sound.channels != 1:
                raise InputError(f"{path} has {sound.channels} channels, not one; {convert}")
            if sound.frames > max_seconds * rate:
                raise InputError(
                    f"{path} lasts {sound.frames / rate:.1f} s, and the limit is {max_seconds:g}; "
                    "split it at its pauses, or raise --max-seconds if there is memory to spare"
                )
            samples = sound.read(dtype="float32")
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}; check its name") from None
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read {path} as audio ({error.error_string}); {convert}") from None
    if not np.isfinite(samples).all():
        raise InputError(f"{path} has samples that are NaN or infinite; make it again")
    return samples

"""A recording, a block at a time, in one channel and at a model's rate."""

from __future__ import annotations

import importlib
import io
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...files import InputError

# Those from .m4a on cannot be read, which a message should say rather than that they are skipped.
_SUFFIXES = re.compile(
    r"\.(wav|flac|og[ga]|opus|mp3|aiff?|au|sph|caf"
    r"|m4[ab]|aac|mp4|webm|wma|amr|3gp|ac3|ape|wv|spx|mk[av]|mov|avi|wmv|flv|mpe?g)",
    re.IGNORECASE,
)
_IN_A_ZIP = re.compile(r"(.*\.zip):(\d+):(\d+)")
# How libsndfile's log says that a header promises more bytes than there are.
_PROMISED = re.compile(r": (\d+) \(should be (\d+)\)")
# A program that writes to a pipe gives about this many, or twice that, for a size it cannot know.
_UNKNOWN_SIZE = 2**31 - 2**24
_BLOCK = 2**16
# Decoders differ by up to two of an MP3's frames.
_MP3_SLACK = 2304


class Clip(NamedTuple):
    name: str
    """As the manifest has it, or its path within the folder."""
    path: Path
    length: int = 0
    """In samples, if a manifest gives it."""


class BadClip(InputError):
    """A fault of one file, which need not stop the others."""


def _package(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"{purpose} audio needs a package; run: pip install {name}") from None


@cache
def _sound_file() -> Any:
    # It would seek after each block, which makes an MP3's decoder lose its state.
    base = _package("soundfile", "reading").SoundFile
    return type("SoundFile", (base,), {"seekable": lambda _: False})


def is_audio(path: Path) -> bool:
    """By its suffix, or else by its contents."""
    if _SUFFIXES.fullmatch(path.suffix) or not path.is_file():
        return bool(_SUFFIXES.fullmatch(path.suffix))
    try:
        with path.open("rb") as file:
            # The byte-order mark of UTF-16 also looks like the start of an MP3.
            is_text = file.peek(2).startswith(b"\xff\xfe")
            return not is_text and _sound_file()(file).close() is None
    except (OSError, RuntimeError, TypeError):
        return False


def write_flac(path: Path, samples: np.ndarray, rate: int) -> None:
    # Through memory, since libsndfile would report a full disk as an unknown error.
    encoded, peak = io.BytesIO(), max(1, np.abs(samples).max())
    _package("soundfile", "writing").write(encoded, samples / peak, rate, format="FLAC")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.getbuffer())


def _bytes_of(path: Path) -> io.BufferedIOBase:
    if not (member := _IN_A_ZIP.fullmatch(str(path))):
        return path.open("rb")
    with open(member[1], "rb") as archive:
        archive.seek(int(member[2]))
        return io.BytesIO(archive.read(int(member[3])))


def _seems_cut(sound: Any, file: io.BufferedIOBase, read: int) -> bool:
    log, stop, size = sound.extra_info, file.tell(), file.seek(0, io.SEEK_END)
    sizes = ((int(promised), int(found)) for promised, found in _PROMISED.findall(log))
    if "ended unexpectedly" in log or any(y + 64 < x < _UNKNOWN_SIZE for x, y in sizes):
        return True
    # The library stops at its own guess of an MP3's length, and after the first of chained Oggs.
    unread = sound.format in ("MP3", "OGG") and size - stop > size / 20 + 2**14
    return unread or read + _MP3_SLACK < 0.98 * sound.frames


class Recording:
    """Iterate for its samples, between -1 and 1. `doubt` then says if it may not be whole."""

    def __init__(self, clip: Clip, rate: int) -> None:
        self._clip, self._rate = clip, rate
        self.doubt: str | None = None
        self.is_unchanged = False
        """Whether the file has one channel and this rate."""

    def __iter__(self) -> Iterator[np.ndarray]:
        path, failure = self._clip.path, _package("soundfile", "reading").LibsndfileError
        try:
            with _bytes_of(path) as file, _sound_file()(file) as sound:
                yield from self._blocks(sound, file)
        except OSError as error:
            raise BadClip(f"cannot open {path}: {error.strerror}; check its name") from None
        except failure as error:
            raise BadClip(
                f"cannot read {path} as audio ({error.error_string}); convert it, as with "
                "ffmpeg -i FILE NEW.wav"
            ) from None

    def _blocks(self, sound: Any, file: io.BufferedIOBase) -> Iterator[np.ndarray]:
        (_, path, listed), rate, read, resampler = self._clip, sound.samplerate, 0, None
        self.is_unchanged = rate == self._rate and sound.channels == 1
        if rate != self._rate:
            resampler = _package("soxr", "resampling").ResampleStream(rate, self._rate, 1)
        while len(block := sound.read(_BLOCK, dtype="float32", always_2d=True).mean(1)):
            if not np.isfinite(block).all():
                raise BadClip(f"{path} has samples that are NaN or infinite; make it again")
            read += len(block)
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(block, last=True)
        # A manifest may count at the model's rate.
        counted = abs(read * self._rate / rate - listed) < 2
        if read + _MP3_SLACK * (sound.format == "MP3") < listed and not counted:
            raise BadClip(
                f"{path} ends after {read} samples, and the manifest gives it {listed}; copy it "
                "again, or correct the manifest"
            )
        if _seems_cut(sound, file, read):
            self.doubt = (
                f"{path} seems to be cut short or damaged; its text is that of the "
                f"{read / rate:.1f} s that could be read"
            )

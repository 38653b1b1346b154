"""A recording, a block at a time, in one channel and at a model's rate."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...files import InputError
from .containers import header_states, lacks_its_end, open_container, package, seconds_of

# Those that lose nothing come first.
SUFFIXES = (
    *(".wav", ".flac", ".aif", ".aiff", ".au", ".sph", ".caf", ".w64", ".ape", ".wv"),
    *(".ogg", ".oga", ".opus", ".spx", ".mp3", ".m4a", ".m4b", ".aac", ".wma", ".amr", ".ac3"),
    *(".mka", ".webm", ".mp4", ".3gp", ".mkv", ".mov", ".avi", ".wmv", ".flv", ".mpg", ".mpeg"),
)
_IN_A_ZIP = re.compile(r"(.*\.zip):(\d+):(\d+)")
_BLOCK = 2**16
# A lossy codec pads a clip by up to two frames, which programs count in different ways.
_PADDING = 4096
# Matroska rounds its times to this many seconds.
_TICK = 1e-3
# A recorder may state the time by another clock than that of its samples.
_DRIFT = 2e-3


class Clip(NamedTuple):
    name: str
    """As the manifest has it, or its path within the folder."""
    path: Path
    length: int = 0
    """In samples, if a manifest gives it."""


class BadClip(InputError):
    """A fault of one file, which need not stop the others."""


def is_audio(path: Path) -> bool:
    """By its suffix, or else by its contents."""
    if path.suffix.lower() in SUFFIXES or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    try:
        with path.open("rb") as file, open_container(file, "") as container:
            return any(stream.codec_context and stream.rate for stream in container.streams.audio)
    except (OSError, package("av").FFmpegError):
        return False


def fairseq_reads(path: Path, samples: np.ndarray) -> bool:
    """Whether training gets these samples from the file. Its loader uses libsndfile, not FFmpeg."""
    soundfile = package("soundfile")
    # fairseq takes any other suffix for a part of an archive, and its manifest has no escapes.
    if path.suffix not in (".wav", ".flac") or not str(path).isprintable():
        return False
    try:
        with soundfile.SoundFile(path) as sound:
            if (sound.frames, sound.channels) != (len(samples), 1):
                return False
            theirs = sound.read(dtype="float32")
    except soundfile.LibsndfileError:
        return False
    return theirs.shape == samples.shape and np.allclose(theirs, samples, atol=1e-4)


def write_flac(path: Path, samples: np.ndarray, rate: int) -> None:
    # Through memory, since libsndfile would report a full disk as an unknown error.
    encoded, peak = io.BytesIO(), max(1, np.abs(samples).max())
    package("soundfile").write(encoded, samples / peak, rate, format="FLAC")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.getbuffer())


def _bytes_of(path: Path) -> BinaryIO:
    if path.is_fifo():  # opening it would wait for ever
        raise BadClip(f"{path} is a pipe; save its sound as a file")
    if not (member := _IN_A_ZIP.fullmatch(str(path))):
        return path.open("rb")
    with open(member[1], "rb") as archive:
        archive.seek(int(member[2]))
        return io.BytesIO(archive.read(int(member[3])))


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[np.ndarray]:
    # Files that were joined may change their rate or their channels on the way.
    for _, alike in groupby(frames, lambda x: (x.format.name, x.layout.name, x.sample_rate)):
        resampler = package("av").AudioResampler("flt", rate=rate, frame_size=_BLOCK)
        for frame in chain(alike, [None]):
            for block in resampler.resample(frame):
                # FFmpeg's own downmix would weight the channels by their places in a room.
                yield block.to_ndarray().reshape(block.samples, -1).mean(1)


class Recording:
    """Iterate for its samples, between -1 and 1. `doubt` then says if it may not be whole."""

    def __init__(self, clip: Clip, rate: int) -> None:
        self._clip, self._rate = clip, rate
        self.doubt: str | None = None
        self.is_plain = False
        """Whether the file is a WAV or a FLAC with one channel and this rate."""

    def __iter__(self) -> Iterator[np.ndarray]:
        path, failure = self._clip.path, package("av").FFmpegError
        try:
            file = _bytes_of(path)
        except OSError as error:
            raise BadClip(f"cannot open {path}: {error.strerror}; check its name") from None
        try:
            with file:
                yield from self._blocks(file)
        except (OSError, failure) as error:
            raise self._unreadable(error.strerror) from None

    def _unreadable(self, cause: str | None) -> BadClip:
        return BadClip(
            f"cannot read {self._clip.path} as audio ({cause}); copy it again, or save it as WAV"
        )

    def _blocks(self, file: BinaryIO) -> Iterator[np.ndarray]:
        _, path, listed = self._clip
        with open_container(file, path.suffix) as container:
            stream, format = container.streams.best("audio"), container.format.name
            if stream is None or stream.codec_context is None or not stream.rate:
                raise self._unreadable("it has no sound that FFmpeg can decode")
            rate, is_lossless = stream.rate, stream.codec_context.codec.lossless
            self.is_plain = format in ("wav", "flac") and (rate, stream.channels) == (self._rate, 1)
            if is_lossless:
                stream.codec_context.options = {"err_detect": "crccheck+explode"}
            decoder, expected = _Decoder(container, stream), seconds_of(container)
            for block in _resampled(decoder, self._rate):
                if not np.isfinite(block).all():
                    raise BadClip(f"{path} has samples that are NaN or infinite; make it again")
                yield block
        seconds, slack = decoder.seconds, 2 * _TICK if is_lossless else _PADDING / rate
        if decoder.lost and not seconds:
            raise self._unreadable("none of it can be decoded")
        # A manifest may count at the model's rate.
        if seconds + slack < listed / rate and abs(seconds - listed / self._rate) > slack:
            raise BadClip(
                f"{path} ends after {round(seconds * rate)} samples, and the manifest gives it "
                f"{listed}; copy it again, or correct the manifest"
            )
        is_short = seconds + slack < expected * (1 if is_lossless else 1 - _DRIFT)
        is_cut = is_short and header_states(expected, file, path.suffix)
        if is_cut or decoder.lost > slack or lacks_its_end(file, format):
            self.doubt = (
                f"{path} seems to be cut short or damaged; its text is that of the "
                f"{seconds:.1f} s that could be read"
            )


class _Decoder:
    """A stream's frames. It goes on after a bad packet, which may be no more than a tag."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._packets = container.demux(stream)
        self.seconds = self.lost = 0.0

    def __iter__(self) -> Iterator[Any]:
        failure = package("av").FFmpegError
        for packet in self._packets:
            try:
                frames = packet.decode()
            except failure:
                self.lost += float((packet.duration or 1) * packet.time_base)
                continue
            for frame in frames:
                self.seconds += frame.samples / frame.sample_rate
                yield frame

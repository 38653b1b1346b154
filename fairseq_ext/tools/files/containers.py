"""Opening a local audio file with FFmpeg, and what its header says about its length."""

from __future__ import annotations

import importlib
import os
import re
from types import SimpleNamespace
from typing import Any, BinaryIO

from ...files import InputError

# FFmpeg's names for the formats that hold their own sound. A playlist or a script is not one.
_FORMATS = (
    "wav,w64,flac,ogg,mp3,aac,mov,matroska,aiff,au,caf,nistsphere,ircam,voc,asf,amr,ac3,eac3,"
    "ape,wv,tta,shn,dss,avi,flv,mpeg,mpegts"
)
# FFmpeg takes the length of these from the bytes that are there, so only libsndfile sees a cut.
_MEASURED = ("wav", "w64", "ogg")
# How libsndfile's log says that a header promises more bytes than there are. It corrects
# other fields in the same words, such as the bytes per second that FFmpeg gives for ADPCM.
_PROMISED = re.compile(r"(?im)^ *(?:rif[fx]|riff size|data) *: (\d+) \(should be (\d+)\)")
# A program that writes to a pipe gives about this many, or twice that, for a size it cannot know.
_UNKNOWN_SIZE = 2**31 - 2**24


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"reading audio needs a package; run: pip install {name}") from None


def _nameless(file: BinaryIO, hidden: int = 0) -> SimpleNamespace:
    """The file from its start. It seems to be `hidden` bytes shorter than it is."""

    def seek(offset: int, whence: int = os.SEEK_SET) -> int:
        return file.seek(offset - hidden if whence == os.SEEK_END else offset, whence)

    file.seek(0)
    return SimpleNamespace(read=file.read, seek=seek, tell=file.tell)


def open_container(file: BinaryIO, suffix: str, *, hidden: int = 0) -> Any:
    """FFmpeg gets the bytes and the suffix but not the name, and may open nothing itself."""
    source = _nameless(file, hidden)
    source.name = f"clip{suffix}"
    limits = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return package("av").open(source, "r", container_options=limits, metadata_errors="ignore")


def seconds_of(container: Any) -> float:
    """The sound's length, which is the header's or an estimate. 0 if FFmpeg has neither."""
    stream = container.streams.best("audio")
    if container.format.name == "caf" and stream.codec_context.name.startswith("pcm"):
        return stream.frames / stream.rate  # its `duration` is that of the bytes that are there
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # A film's sound may end before its picture. Matroska gives each track's end in a tag.
    if time := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        end = 3600 * int(time[1]) + 60 * int(time[2]) + float(time[3])
    elif container.duration and len(container.streams) == 1:
        end = container.duration / package("av").time_base
    else:
        return 0
    return end - float((stream.start_time or 0) * stream.time_base)


def header_states(seconds: float, file: BinaryIO, suffix: str) -> bool:
    """PyAV does not say if a length is an estimate, but an estimate follows the file's size."""
    with open_container(file, suffix, hidden=file.seek(0, os.SEEK_END) // 100) as container:
        return seconds_of(container) == seconds


def lacks_its_end(file: BinaryIO, format: str) -> bool:
    """Whether bytes that the header promises are missing, or an Ogg's last page."""
    if format not in _MEASURED:
        return False
    soundfile = package("soundfile")
    try:
        with soundfile.SoundFile(_nameless(file)) as sound:
            log = sound.extra_info
    except soundfile.LibsndfileError:
        return False
    sizes = ((int(promised), int(found)) for promised, found in _PROMISED.findall(log))
    return "lacks an end-of-stream bit" in log or any(y + 64 < x < _UNKNOWN_SIZE for x, y in sizes)

"""The command: every clip that can be read gets its row, and every other is named."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ...files import InputError
from ...files.text import TextFile
from ...metrics import edit_counts, require_editdistance
from ..files.audio import BadClip, Recording
from ..files.clips import list_clips
from ..files.predictions import check_format, table_writer
from .recogniser import Recogniser
from .references import read_references


class Summary(NamedTuple):
    clips: int
    written: int
    faults: list[str]
    references: Path | None
    words: tuple[int, int] = (0, 0)
    """The errors, and the references' length."""
    characters: tuple[int, int] = (0, 0)
    """The same, with the spaces between words."""


def transcribe(
    checkpoint: Path,
    source: Path,
    output: Path,
    *,
    references: Path | None,
    data: Path | None,
    encoding: str | None,
    max_seconds: float,
    cpu: bool,
) -> Summary:
    """With no `references`, a manifest's label file is used if it has one."""
    if not max_seconds > 0:
        raise InputError(f"--max-seconds must be greater than 0, got {max_seconds}")
    check_format(output)
    clips, recogniser = list_clips(source, encoding), Recogniser(checkpoint, data, max_seconds, cpu)
    if references is None and source.is_file():
        beside = source.with_suffix(f".{recogniser.labels}")
        references = beside if beside.is_file() else None
    inputs = (checkpoint, source, references, *(clip.path for clip in clips))
    if output.exists() and any(x and x.exists() and output.samefile(x) for x in inputs):
        raise InputError(f"--output would overwrite the input {output}; choose another file")
    wanted = []
    if references:
        require_editdistance("a WER", InputError)
        wanted = read_references(TextFile(references, encoding), len(clips), recogniser)
    written, faults, pairs = 0, [], []
    with table_writer(output, ("path", "text")) as write_row:
        for place, clip in enumerate(tqdm(clips, "Transcribing", unit="clip", mininterval=1)):
            try:
                text = recogniser(recording := Recording(clip, recogniser.rate))
            except BadClip as fault:
                faults.append(str(fault))
                continue
            write_row({"path": clip.name, "text": text})
            written += 1
            faults += [recording.doubt] if recording.doubt else []
            pairs += [(text.split(), wanted[place])] if wanted else []
        if not written:
            raise InputError("\n".join(faults))
    if not pairs:
        return Summary(len(clips), written, faults, references)
    words = list(zip(*pairs, strict=True))
    characters = ([" ".join(text) for text in side] for side in words)
    counts = edit_counts(*words), edit_counts(*characters)
    return Summary(len(clips), written, faults, references, *counts)

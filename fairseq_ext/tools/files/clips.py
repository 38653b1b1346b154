"""Which recordings there are: those of fairseq's manifest, or of a folder."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...files import InputError
from ...files.text import TextFile
from .audio import Clip, is_audio

logger = logging.getLogger(__name__)


def _natural(path: Path) -> tuple[list[str | int], str]:
    """So that clip2 comes before clip10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Through links too, unless one leads back up."""
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir(), key=_natural):
        if path.name.startswith(".") or not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _files(path, above)


def _of_folder(folder: Path) -> list[Clip]:
    clips, others = [], Counter[str]()
    for path in _files(folder, frozenset()):
        # Hidden ones are what macOS and editors leave behind.
        hidden = path.name.startswith(".")
        if not hidden and (is_audio(path) or not path.exists()):
            clips.append(Clip(path.relative_to(folder).as_posix(), path))
        else:
            others["hidden" if hidden else path.suffix.lower() or path.name] += 1
    if others:
        kinds = ", ".join(f"{kind} ({count})" for kind, count in others.most_common(10))
        logger.warning(f"{folder} also has files that are no recordings: {kinds}")
    return clips


def _of_manifest(manifest: TextFile) -> list[Clip]:
    root, *lines = [line.strip() for line in manifest] or [""]
    rows = [line.partition("\t") for line in lines if line]
    absolute = rows and all(Path(name).is_absolute() for name, _, _ in rows)
    if "\t" in root or not (absolute or Path(root).is_dir()):
        raise manifest.error(
            1,
            f"{root[:200]!r} is not a folder; a manifest starts with the folder of its audio, and "
            "then has each file's name, a tab and its length",
        )
    return [Clip(name, Path(root, name), int(n) if n.isdecimal() else 0) for name, _, n in rows]


def list_clips(source: Path, encoding: str | None = None) -> list[Clip]:
    """Those of a manifest, in its order, or of a folder and its subfolders, by name."""
    if source.is_file() and is_audio(source):
        return [Clip(source.name, source)]
    clips = _of_folder(source) if source.is_dir() else _of_manifest(TextFile(source, encoding))
    if not clips:
        raise InputError(f"{source} has no audio files; give a manifest or a folder of clips")
    return clips

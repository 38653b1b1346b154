"""Outputs that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...files import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _workspace(destination: Path) -> Iterator[Path]:
    # Beside the destination, because a rename is atomic only within one file system.
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=f".{destination.name[:64]}.", dir=destination.parent)
    except OSError as error:
        raise InputError(f"cannot write {destination}: {error}; choose another output") from None
    try:
        yield Path(folder)
    except Exception as error:
        # torch, safetensors and tokenizers each wrap the system's error in one of their own.
        text = f"{error} {error.__context__}"
        if cause := next((x for x in map(os.strerror, _NO_ROOM) if x in text), None):
            raise InputError(
                f"cannot write {destination}: {cause}; make room, or choose another output"
            ) from None
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_file(destination: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `destination` if the block succeeds."""
    if destination.exists() and not destination.is_file():
        raise InputError(f"{destination} is not a regular file; give a file name as the output")
    destination = destination.resolve()
    with _workspace(destination) as workspace:
        draft = workspace / destination.name
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if destination.exists():
            shutil.copymode(destination, draft)
        draft.replace(destination)


@contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `destination` if the block succeeds."""
    destination = destination.resolve()
    if destination.exists() and not destination.is_dir():
        raise InputError(f"{destination} is a file; give a folder name as the output")
    if destination.exists() and any(destination.iterdir()):
        raise InputError(f"{destination} is not empty; choose a new folder, or remove this one")
    with _workspace(destination) as workspace:
        draft = workspace / destination.name
        draft.mkdir()
        yield draft
        draft.replace(destination)

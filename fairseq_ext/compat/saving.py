"""Checkpoints that are whole or absent, whenever the process is killed or the disk fills up."""

from __future__ import annotations

import errno
import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from types import ModuleType
from typing import Any

from .imports import Overlay


def _flush(path: str) -> None:
    """Otherwise a machine that loses power can keep the new name and lose the contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):  # others: it is not supported
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _drafting(path: str) -> Iterator[str]:
    # fairseq's own name for a draft, so the next save of `path` overwrites one left by a kill.
    draft = f"{path}.tmp"
    try:
        yield draft
    except Exception as error:
        with suppress(OSError):
            os.remove(draft)
        # torch.save turns a failed write into "unexpected pos".
        cause = error if isinstance(error, OSError) else error.__context__
        if not (isinstance(cause, OSError) and cause.errno):
            raise
        raise OSError(
            cause.errno,
            f"cannot write {path}: {cause.strerror}. Earlier checkpoints are unharmed; once that "
            "is mended, the same command resumes",
        ) from error


def save_atomically(module: ModuleType) -> bool:
    """fairseq writes one file under a draft name, but copies it straight over the others."""
    paths, torch, save = module.PathManager, module.torch, module.torch_persistent_save

    failures: list[Exception] = []

    def rename(source: str, destination: str) -> None:
        # An older copy only logs that its last try failed, and puts the broken draft in place.
        if failures:
            raise failures.pop()
        _flush(source)
        paths.rename(source, destination)

    def copy(source: str, destination: str, overwrite: bool = False) -> Any:
        if not (overwrite and paths.supports_rename(destination)):
            return paths.copy(source, destination, overwrite=overwrite)
        # A plain copy writes through a link, and keeps the permissions of the file it overwrites.
        target = os.path.realpath(destination)
        with _drafting(target) as draft:
            if copied := paths.copy(source, draft, overwrite=True):
                with suppress(OSError):
                    os.chmod(draft, os.stat(target).st_mode)
                _flush(draft)
                os.replace(draft, target)
        return copied

    def save_from_start(state: Any, file: Any, *args: Any, **options: Any) -> None:
        failures.clear()
        try:
            # After a failed write fairseq tries again, behind what it has already written.
            if isinstance(file, io.BufferedWriter) and file.seekable() and file.tell():
                file.seek(0)
                file.truncate()
            torch.save(state, file, *args, **options)
        except Exception as error:
            failures.append(error)
            raise

    @wraps(save)
    def torch_persistent_save(obj: Any, filename: Any, *args: Any, **options: Any) -> Any:
        with _drafting(filename):
            return save(obj, filename, *args, **options)

    vars(module).update(
        PathManager=Overlay(paths, copy=copy, rename=rename),
        torch=Overlay(torch, save=save_from_start),
        torch_persistent_save=torch_persistent_save,
    )
    return True


def write_in_step(module: ModuleType) -> bool:
    """iopath queues torch's buffers without copying them, and fairseq then makes no other files.

    Training starts by filling in the config's defaults or, in an older copy, in `call_main`.
    """
    name = "call_main" if hasattr(module, "call_main") else "add_defaults"
    start = getattr(module, name)

    @wraps(start)
    def start_and_wait(cfg: Any, *args: Any, **options: Any) -> Any:
        settings: Any = getattr(cfg, "checkpoint", None)
        if getattr(settings, "write_checkpoints_asynchronously", False):
            settings.write_checkpoints_asynchronously = False
            logging.getLogger("fairseq_ext").warning(
                "training waits for each checkpoint despite --write-checkpoints-asynchronously, "
                "since fairseq's own queue corrupts the files and hides a failed write"
            )
        return start(cfg, *args, **options)

    vars(module)[name] = start_and_wait
    return True

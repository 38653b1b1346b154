"""The check's page, which is written as it goes, and its deadline."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


class TooSlow(BaseException):
    """Not an `Exception`, which a compiler would catch."""


def _interrupt(*_: object) -> None:
    raise TooSlow("out of time; a second run starts from the compilers' caches")


class Report:
    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.page = folder, folder / "report.md"
        self.page.write_text("")
        self.failures: list[str] = []
        self._deadline = time.monotonic() + seconds

    def write(self, *paragraphs: str) -> None:
        with self.page.open("a", encoding="utf-8") as page:
            for paragraph in paragraphs:
                print(paragraph, end="\n\n", flush=True)
                print(paragraph, end="\n\n", file=page)

    def verdict(self, name: str, right: bool) -> str:
        self.failures += [] if right else [name]
        return "ok" if right else "FAIL"

    @contextmanager
    def attempt(self, name: str, seconds: float = 60, required: bool = True) -> Iterator[None]:
        """A part that fails or takes too long is named, and the check goes on."""
        previous = signal.signal(signal.SIGALRM, _interrupt)
        try:
            try:
                left = min(seconds, self._deadline - time.monotonic())
                # Again each second, in case something swallows the first.
                signal.setitimer(signal.ITIMER_REAL, max(left, 0.001), 1)
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except (Exception, TooSlow) as error:  # a peer may raise anything
            reason = str(error).strip().partition("\n")[0][:200]
            self.write(f"- {name}: {type(error).__name__}: {reason}")
            self.failures += [name] * required
        finally:
            signal.signal(signal.SIGALRM, previous)
            torch.cuda.empty_cache()

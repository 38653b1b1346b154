"""Naming the term behind an update that failed. A healthy update never waits for the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class TermFaults:
    """`losses` is a list for the length of an update."""

    def __init__(self) -> None:
        self.losses: list[tuple[str, Tensor]] | None = None

    def note(self, terms: Any) -> None:
        if self.losses is not None and isinstance(terms, Mapping):
            self.losses += [(k, x.detach()) for k, x in terms.items() if isinstance(x, Tensor)]


def non_finite(losses: list[tuple[str, Tensor]]) -> str:
    faulty = {name: float(loss.sum()) for name, loss in losses if not loss.isfinite().all()}
    return ", ".join(f"the loss {name!r} is {value}" for name, value in faulty.items())

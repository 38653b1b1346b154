"""Naming the term behind an update that failed. A healthy update never waits for the device."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

logger = logging.getLogger(__name__)


class TermFaults:
    def __init__(self) -> None:
        self._losses: list[tuple[str, Tensor]] | None = None

    def note(self, terms: Any) -> None:
        if self._losses is not None and isinstance(terms, Mapping):
            self._losses += [(k, x.detach()) for k, x in terms.items() if isinstance(x, Tensor)]

    def around_update(self, update: Callable[[], Any]) -> Any:
        losses = self._losses = []
        try:
            result = update()
        except FloatingPointError as error:
            if problem := _non_finite(losses):
                raise FloatingPointError(f"{problem}; {error}") from error
            raise
        finally:
            self._losses = None
        if result is None and (problem := _non_finite(losses)):
            logger.warning(problem)
        return result


def _non_finite(losses: list[tuple[str, Tensor]]) -> str:
    faulty = {name: float(loss.sum()) for name, loss in losses if not loss.isfinite().all()}
    return ", ".join(f"the loss {name!r} is {value}" for name, value in faulty.items())

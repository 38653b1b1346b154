"""The weights of model-supplied losses: reading them, checking them, and ramping them up."""

import difflib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from .._flags import read_numbers, read_pairs

logger = logging.getLogger(__name__)


def _read_ramp(name: str, text: str) -> tuple[int, int]:
    first, _, last = text.rpartition("..")
    first = first or "0"
    if not (first.isdecimal() and last.isdecimal() and int(first) < int(last)):
        raise ValueError(
            f"--loss-ramps: {name!r} needs LAST or FIRST..LAST, update counts with FIRST < LAST, "
            f"got {text!r}"
        )
    return int(first), int(last)


def _nearest(name: str, candidates: Collection[str]) -> str | None:
    folded = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.5)
    return folded[matches[0]] if matches else None


class LossWeights:
    def __init__(self, weights: Any, ramps: Any) -> None:
        self._weights = read_numbers("--loss-weights", weights, "ce=1,kl=0.5")
        pairs = read_pairs("--loss-ramps", ramps, "kl=1000")
        self._ramps = {name: _read_ramp(name, text) for name, text in pairs.items()}
        self._names_checked = False
        if self._weights and not any(self._weights.values()):
            raise ValueError(
                f"every weight in --loss-weights is 0 ({', '.join(self._weights)}), so nothing "
                "would be trained; give at least one loss another weight"
            )
        for name in self._ramps:
            if self._weights and name not in self._weights:
                raise ValueError(
                    f"--loss-ramps names {name!r}, which has no weight "
                    f"(given: {', '.join(self._weights)})"
                )

    def __str__(self) -> str:
        weights = [f"{name}={weight:g}" for name, weight in self._weights.items()]
        ramps = [f"{name} ramped over {a}..{b}" for name, (a, b) in self._ramps.items()]
        return ", ".join([*(weights or ["every weight 1"]), *ramps])

    def check_names(self, terms: Mapping[str, Any]) -> None:
        unmatched = [name for name in {**self._weights, **self._ramps} if name not in terms]
        for name, term in terms.items():
            if self._weights and term is not None and name not in self._weights:
                typo = _nearest(name, unmatched)
                raise ValueError(
                    f"model returned loss {name!r}, which has no weight; add it to --loss-weights "
                    f"(given: {', '.join(self._weights)})"
                    + (f". Is {typo!r} a typo for it?" if typo else "")
                )
        # Only a warning, because some terms come in some batches alone.
        for name in () if self._names_checked else unmatched:
            meant = _nearest(name, terms)
            logger.warning(
                f"the loss {name!r} has a weight or ramp, but the model's first batch returned "
                f"only {', '.join(terms) or 'no losses'}"
                + (f". Is it a typo for {meant!r}?" if meant else "")
            )
        self._names_checked = True

    def full(self, name: str) -> float:
        return self._weights.get(name, 1.0)

    def ramped(self, name: str, update: int) -> float:
        if name not in self._ramps:
            return self.full(name)
        first, last = self._ramps[name]
        return self.full(name) * min(1, max(0, (update - first) / (last - first)))

"""--loss-weights and --loss-ramps, which name the terms and the model's losses alike."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.dataclass import FairseqDataclass
from torch import Tensor

from ._flags import flag, read_numbers, read_pairs, within

logger = logging.getLogger(__name__)


# `Any` takes a string from the command line, and a mapping from Hydra.
@dataclass
class TermWeightsConfig(FairseqDataclass):
    loss_weights: Any = flag(None, "each term's weight, as in r3f=2,kl=0.5; by default all are 1")
    loss_ramps: Any = flag(None, "updates over which a weight rises from 0, as in kl=100..1000")
    term_gradients_every: int = flag(0, "log gnorm_<term> every N updates", within())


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


class TermWeights:
    """Every name that is not among `terms` is taken for one of the model's losses.

    If any of those has a weight, all must have one.
    """

    def __init__(self, weights: Any, ramps: Any, terms: Collection[str] = ()) -> None:
        self._weights = read_numbers("--loss-weights", weights, "ce=1,kl=0.5")
        pairs = read_pairs("--loss-ramps", ramps, "kl=1000")
        self._ramps = {name: _read_ramp(name, text) for name, text in pairs.items()}
        self._terms, self._names_checked = terms, False
        self.others = [name for name in {**self._weights, **self._ramps} if name not in terms]
        self._listed = [name for name in self._weights if name not in terms]

    def check_others(self) -> None:
        if self._listed and not any(map(self.at, self._listed)):
            raise ValueError(
                f"every weight in --loss-weights is 0 ({', '.join(self._listed)}), so none of the "
                "model's losses would be trained; give at least one another weight"
            )
        for name in self.others if self._listed else ():
            if name not in self._listed:
                raise ValueError(
                    f"--loss-ramps names {name!r}, which has no weight "
                    f"(given: {', '.join(self._listed)})"
                )

    def __str__(self) -> str:
        weights = [f"{name}={weight:g}" for name, weight in self._weights.items()]
        ramps = [f"{name} ramped over {a}..{b}" for name, (a, b) in self._ramps.items()]
        return ", ".join([*weights, *ramps])

    def at(self, name: str, update: int | None = None) -> float:
        """With no `update`, as in validation, the full weight, so that its losses compare."""
        weight = self._weights.get(name, 1.0)
        if update is None or name not in self._ramps:
            return weight
        first, last = self._ramps[name]
        return weight * min(1, max(0, (update - first) / (last - first)))

    def weigh(self, losses: Mapping[str, Any], update: int | None) -> dict[str, Tensor]:
        """The weighted sum of each of the model's losses that is there and has a weight."""
        self._check_names(losses)
        return {
            name: self.at(name, update) * torch.as_tensor(loss).float().sum()
            for name, loss in losses.items()
            if loss is not None and self.at(name)
        }

    def _check_names(self, losses: Mapping[str, Any]) -> None:
        unmatched = [name for name in self.others if name not in losses]
        for name, loss in losses.items():
            if name in self._terms:
                raise ValueError(f"the model's loss {name!r} has the name of a term; rename it")
            if self._listed and loss is not None and name not in self._listed:
                typo = _nearest(name, unmatched)
                raise ValueError(
                    f"model returned loss {name!r}, which has no weight; add it to --loss-weights "
                    f"(given: {', '.join(self._listed)})"
                    + (f". Is {typo!r} a typo for it?" if typo else "")
                )
        # Only a warning, because some losses come in some batches alone.
        for name in () if self._names_checked else unmatched:
            meant = _nearest(name, losses)
            logger.warning(
                f"the loss {name!r} has a weight or ramp, but the model's first batch returned "
                f"only {', '.join(losses) or 'no losses'}"
                + (f". Is it a typo for {meant!r}?" if meant else "")
            )
        self._names_checked = True

"""Word and unit error rates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from ._statistic import Named, Totals, Values, log_scores


def require_editdistance(purpose: str, error: type[ValueError] = ValueError) -> None:
    if find_spec("editdistance") is None:
        raise error(f"{purpose} needs a package; run: pip install editdistance")


def edit_counts(hypotheses: Sequence[Sequence], references: Sequence[Sequence]) -> tuple[int, int]:
    """The total edit distance, and the references' total length."""
    import editdistance

    return sum(map(editdistance.eval, hypotheses, references)), sum(map(len, references))


@dataclass(frozen=True)
class ErrorRate(Named):
    """Logs the total edit distance over the references' total length, in percent.

    The value `name` is `(hypotheses, references)`: for each sentence, a list of words or units.
    """

    name: str
    _: KW_ONLY
    digits: int = 3

    def _log_keys(self) -> tuple[str, ...]:
        return self.name, f"_{self._entry()}"

    def _entry(self) -> str:
        return f"{self.name}:edits"

    def _check_usable(self) -> None:
        require_editdistance(self.name)

    def encode(self, values: Values) -> Values:
        if self.name not in values:
            return {}
        hypotheses, references = values[self.name]
        if len(hypotheses) != len(references):
            raise ValueError(
                f"ErrorRate({self.name!r}) got {len(hypotheses)} hypotheses for "
                f"{len(references)} references"
            )
        return {self._entry(): torch.tensor(edit_counts(hypotheses, references), device="cpu")}

    def log(self, totals: Totals) -> None:
        if self._entry() in totals:
            log_scores(self._entry(), totals[self._entry()], {self.name: _percent}, self.digits)


def _percent(counts: Tensor) -> float:
    return float(100 * counts[0] / counts[1])

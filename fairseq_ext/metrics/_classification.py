"""Scores of a classifier."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ._statistic import Named, Totals, Values, log_scores

# Every score takes `counts`, [3, classes]: the matrix's diagonal, its sums per predicted class and
# its sums per true class.


def accuracy(counts: Tensor) -> float:
    hits, _, actual = counts
    return 100 * float(hits.sum() / actual.sum())


def macro_f1(counts: Tensor) -> float:
    """The mean F1 of the classes that occur, as a target or as a prediction."""
    hits, predicted, actual = counts
    return 100 * float((2 * hits / (predicted + actual)).nanmean())


def matthews(counts: Tensor) -> float:
    """Matthews' correlation for any number of classes (Gorodkin, 2004); 0 where undefined."""
    hits, predicted, actual = counts
    rows = actual.sum()
    spread = float((rows**2 - predicted @ predicted) * (rows**2 - actual @ actual))
    return float(hits.sum() * rows - predicted @ actual) / math.sqrt(spread) if spread else 0.0


def binary_f1(class_counts: Tensor) -> float:
    """The F1 of one column of `counts`; 0 if that class never occurs."""
    hits, predicted, actual = class_counts
    return 200 * float(hits / (predicted + actual).clamp(min=1))


SCORES: dict[str, Callable[[Tensor], float]] = {
    "accuracy": accuracy,
    "f1_macro": macro_f1,
    "mcc": matthews,
}


def confusion_counts(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    # `bincount` would wait for the device to learn its own output size.
    counts = predicted.new_zeros((3, classes), dtype=torch.float64)
    ones = torch.ones_like(target, dtype=torch.float64)
    counts[0].index_add_(0, target, ones * (predicted == target))
    counts[1].index_add_(0, predicted, ones)
    counts[2].index_add_(0, target, ones)
    return counts


@dataclass(frozen=True)
class ConfusionMatrix(Named):
    """Logs `accuracy` and `f1_macro` in percent and `mcc_scale` × `mcc`, each after `prefix`.

    The value `name` is `(logits, target)`, of shapes `[..., classes]` and `[...]`. With
    `(logits, target, positive)` it also logs `f1`, that of the class whose index is `positive`.
    Only the matrix's diagonal and margins are kept, so the cost is linear in the classes.
    """

    name: str
    _: KW_ONLY
    prefix: str = ""
    mcc_scale: float = 1.0
    digits: int = 4

    def _log_keys(self) -> tuple[str, ...]:
        return f"_{self.name}", *(self.prefix + score for score in SCORES)

    def _maximizes(self, key: str) -> bool:
        return key in (self.prefix + score for score in (*SCORES, "f1"))

    def encode(self, values: Values) -> Values:
        if self.name not in values:
            return {}
        logits, target, *positive = values[self.name]
        if logits.shape[:-1] != target.shape:
            raise ValueError(
                f"ConfusionMatrix({self.name!r}) needs logits [..., classes] and a target [...], "
                f"got {tuple(logits.shape)} and {tuple(target.shape)}"
            )
        predicted = logits.argmax(-1).flatten()
        counts = confusion_counts(predicted, target.flatten().long(), logits.shape[-1])
        if not positive or positive[0] is None:
            return {self.name: counts}
        return {self.name: counts, f"{self.name}:positive": counts[:, positive[0]]}

    def log(self, totals: Totals) -> None:
        overall = {**SCORES, "mcc": lambda counts: self.mcc_scale * matthews(counts)}
        for key, scores in ((self.name, overall), (f"{self.name}:positive", {"f1": binary_f1})):
            if key in totals:
                named = {self.prefix + name: score for name, score in scores.items()}
                log_scores(key, totals[key], named, self.digits)

"""Per-tile maths of the contrastive losses: each row has one match among the candidates."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ._objective import Objective, Stats
from ._softmax import CrossEntropy, Targets, row_maximum


@dataclass(frozen=True)
class Matches:
    """`columns` holds each row's match. Candidates with equal `ids` are duplicates."""

    columns: Tensor
    candidates: int
    ids: Tensor | None

    def hide_duplicates(self, logits: Tensor, rows: slice) -> None:
        if self.ids is not None:
            columns = self.columns[rows, None]
            duplicate = (self.ids[columns] == self.ids).scatter_(1, columns, False)
            logits.masked_fill_(duplicate, -torch.inf)


class SoftmaxOverPairs(CrossEntropy):
    def __init__(self, matches: Matches) -> None:
        super().__init__(Targets(matches.columns, 1.0, 0.0, 0.0, 0, matches.candidates))
        self.matches = matches

    def process(
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        self.matches.hide_duplicates(logits, rows)
        return super().process(logits, rows, known, upstream)


class SigmoidOverPairs(Objective):
    """Σ softplus(-z × logit), with z = 1 for the match and -1 otherwise."""

    def __init__(self, matches: Matches) -> None:
        self.matches = matches

    def process(
        self, logits: Tensor, rows: slice, known: Stats | None, upstream: Tensor | None
    ) -> Stats:
        (scores,), match = logits, self.matches.columns[rows, None]
        self.matches.hide_duplicates(scores, rows)
        correct = row_maximum(scores)[1] == match[:, 0]
        scores.scatter_(1, match, -scores.gather(1, match))
        # Past 40, softplus equals its argument even in fp64.
        stats = known or {"loss": F.softplus(scores, threshold=40).sum(-1), "correct": correct}
        if upstream is not None:
            scores.sigmoid_().mul_(upstream[:, None])
            scores.scatter_(1, match, -scores.gather(1, match))
        return stats

    def evaluate(self, stats: Stats) -> Stats:
        return {**stats, "loss": stats["loss"].clone()}

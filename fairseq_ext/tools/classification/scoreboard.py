"""The task metrics of a stream of predictions, with the criterion's formulas."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ...files import InputError
from ...metrics import SCORES, binary_f1, confusion_counts, moments, pearson
from ..files.table import Row, Table
from .classifier import Classifier
from .labels import LabelNames

logger = logging.getLogger(__name__)


class Scoreboard:
    """Rows without a label are left out. `strict` is for a column that the user has named."""

    def __init__(self, classifier: Classifier, table: Table, *, strict: bool) -> None:
        self._classifier, self._table = classifier, table
        self._classes = {name: index for index, name in enumerate(classifier.labels or ())}
        self._sums: Tensor | None = None
        self._squared_error = 0.0
        self._names, self._warned = LabelNames(self._classes), False
        self._scorable = (bool(self._classes) or classifier.outputs == 1) and self._fits(strict)

    def _fits(self, strict: bool) -> bool:
        try:
            self._check_labels()
        except InputError as error:
            if strict:
                raise
            logger.warning(f"{error}. So the column {self._table.label_name!r} gives no metrics")
            return False
        return True

    def _check_labels(self) -> None:
        unknown = None
        for row in self._table:
            if row.label is None:
                continue
            if not self._classes:
                self._table.number_in(row)
            elif self._names.find(row.label) is None:
                unknown = unknown or row
            else:
                return
        if unknown:
            raise self._table.error(
                unknown.line,
                f"neither {unknown.label!r} nor any later label is one of the model's, such as "
                f"{next(iter(self._classes))!r}; write them as in training",
            )

    def add(self, rows: Sequence[Row], logits: Tensor) -> None:
        labelled = [index for index, row in enumerate(rows) if row.label is not None]
        if not labelled or not self._scorable:
            return
        rows, logits = [rows[index] for index in labelled], logits[labelled]
        if self._classes:
            target = torch.tensor([self._class_of(row) for row in rows])
            sums = confusion_counts(logits.argmax(-1), target, len(self._classes) + 1)
        else:
            target = torch.tensor(
                [[self._table.number_in(row)] for row in rows], dtype=torch.float64
            )
            sums = moments(logits, target)
            self._squared_error += float((logits - target).square().sum())
        self._sums = sums if self._sums is None else self._sums + sums

    def _class_of(self, row: Row) -> int:
        name = self._names.find(row.label or "")
        if name is None and not self._warned:
            self._warned = True
            logger.warning(
                f"{self._table.path}, line {row.line}: the model does not know the label "
                f"{row.label!r}; rows with unknown labels count as one more class, always missed"
            )
        return len(self._classes) if name is None else self._classes[name]

    def metrics(self) -> dict[str, float]:
        if self._sums is None:
            return {}
        if not self._classes:
            return {
                "pearson": pearson(self._sums),
                "mse": self._squared_error / float(self._sums[0]),
            }
        scores = {name: score(self._sums) for name, score in SCORES.items()}
        if self._classifier.positive is not None:
            scores["f1"] = binary_f1(self._sums[:, self._classifier.positive])
        return scores

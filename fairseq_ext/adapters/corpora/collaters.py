"""Stand-ins for a dataset's `collater`, which add each row's corpus and weight to its batch.

They run in the data loader, and are classes since its workers may get them by pickle.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.data import BaseWrapperDataset, RoundRobinZipDatasets

from .origins import PairLines

CORPUS, WEIGHT = "fairseq_ext_corpus", "fairseq_ext_weight"
_REPEAT = "fairseq_ext_repeat"
_NO_CORPUS = -1


class RowMarks(NamedTuple):
    """For each part of a dataset, its place among all corpora and its weight; and each line's."""

    places: np.ndarray
    weights: np.ndarray | None = None
    line_weights: np.ndarray | None = None
    pair_lines: PairLines | None = None
    """If the parts are language pairs, each of which numbers its rows from 0."""

    def mark(self, batch: Any, part: np.ndarray, line: np.ndarray) -> Any:
        line = self.pair_lines.locate(part, line) if self.pair_lines else line
        # --pad-to-fixed-bsz adds rows that have no id.
        target = batch.get("target")
        spare = (0, max(0, len(target) - len(part)) if torch.is_tensor(target) else 0)
        places = np.pad(self.places[part], spare, constant_values=_NO_CORPUS)
        batch = {**batch, CORPUS: torch.from_numpy(places)}
        if self.weights is not None:
            weights = self.weights[part].astype(np.float64)
            weights = weights if self.line_weights is None else weights * self.line_weights[line]
            # In fp64, since the trainer rounds a batch's fp32 tensors to half precision.
            batch[WEIGHT] = torch.from_numpy(np.pad(weights, spare))
        return batch


class ById:
    """For a dataset whose ids say where a row is from, or whose rows are all of one part."""

    def __init__(self, dataset: Any, table: RowMarks, locate: Callable[..., Any] | None) -> None:
        self.dataset, self._table, self._locate = dataset, table, locate

    def _collate(self, items: Sequence[Any], **options: Any) -> Any:
        return type(self.dataset).collater(self.dataset, items, **options)

    def __call__(self, items: Sequence[Any], **options: Any) -> Any:
        if not (batch := self._collate(items, **options)):
            return batch
        ids = batch["id"].numpy()
        batch = self._table.mark(batch, *(self._locate(ids) if self._locate else (ids * 0, ids)))
        repeats = Counter(int(x["id"]) for x in items if isinstance(x, dict) and _REPEAT in x)
        for line, count in repeats.items():
            batch[CORPUS][np.flatnonzero(ids == line)[:count]] = _NO_CORPUS
        return batch


class ByPart(ById):
    """For a mix of language pairs, each of whose ids start from 0."""

    def __call__(self, items: Sequence[Any], **options: Any) -> Any:
        if not items:
            return self._collate(items, **options)
        numbered = isinstance(items[0], tuple)
        parts, own = zip(*(items if numbered else ((x[CORPUS], x) for x in items)), strict=True)
        # The collater sorts the rows. With their places for ids, it says how.
        placed = [{**item, "id": place} for place, item in enumerate(own)]
        batch = self._collate(
            list(zip(parts, placed, strict=True)) if numbered else placed, **options
        )
        order = batch["id"].numpy()
        batch["id"] = torch.tensor([item["id"] for item in own], device="cpu")[batch["id"]]
        return self._table.mark(batch, np.array(parts)[order], batch["id"].numpy())


class Numbered(BaseWrapperDataset):
    """A part of a `ConcatDataset`, whose items would not say which it is."""

    def __init__(self, dataset: Any, part: int) -> None:
        super().__init__(dataset)
        self._part = part

    def __getitem__(self, index: int) -> Any:
        return {**self.dataset[index], CORPUS: self._part}

    def collater(self, samples: Sequence[Any], **options: Any) -> Any:
        return self.dataset.collater(samples, **options)


class EachLineOnce(RoundRobinZipDatasets):
    """Marks the rows with which a short validation set is filled up to the longest one's length."""

    def __getitem__(self, index: int) -> Any:
        items = super().__getitem__(index)
        for key, lines in self._ordered_indices.items() if self.eval_key is None else ():
            if index >= len(lines):
                items[key] = {**items[key], _REPEAT: True}
        return items

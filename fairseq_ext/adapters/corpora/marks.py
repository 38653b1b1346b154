"""Having a task's datasets mark their batches, whenever it loads one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import ConcatDataset, RoundRobinZipDatasets
from torch import Tensor

from ...files.weights import read_weights
from . import origins
from .collaters import CORPUS, WEIGHT, ById, ByPart, Numbered, Table

_NO_LINES = (
    "--sentence-weights does not work with {task}, since {reason}; a translation task can weigh "
    "whole shards or language pairs with --corpus-weights"
)


class Corpora:
    """Says of each row of a task's batches which corpus it is from, and what it weighs.

    Build it before the task makes its batches, as in a criterion's `__init__`.

    Args:
        train_subset: the split that has weights.
        sentence_weights: a file with a number for each line of that split, through all its shards.
        corpus_weights: by language pair, or by shard under `translation`. Any other's is 1.
        by_corpus: whether `of` will be asked, which needs a task that has corpora.

    Attributes:
        names: those of the corpora of all the splits that have been loaded. It only grows.
    """

    def __init__(
        self,
        task: Any,
        *,
        train_subset: str = "train",
        sentence_weights: str | None = None,
        corpus_weights: Mapping[str, float] | None = None,
        by_corpus: bool = False,
    ) -> None:
        self.names: list[str] = []
        self._task, self._train_subset, self._by_corpus = task, train_subset, by_corpus
        self._file, self._by_name = sentence_weights, dict(corpus_weights or {})
        if self._file and (reason := origins.obstacle_to_lines(task)):
            raise ValueError(_NO_LINES.format(task=type(task).__name__, reason=reason))
        if (self._by_name or by_corpus) and not origins.has_corpora(task):
            raise ValueError(
                f"--{'corpus-weights' if self._by_name else 'report-by-corpus'} needs the shards "
                f"or language pairs of a translation task, which {type(task).__name__} lacks"
            )
        self._load, task.load_dataset = task.load_dataset, self._load_and_mark
        for split in task.datasets:
            self._mark(split)

    def weights(self, sample: Mapping[str, Any]) -> Tensor:
        """`[B]`, each training row's. A dummy batch may be a validation batch, and have none."""
        return _entry(sample, WEIGHT).float()

    def of(self, sample: Mapping[str, Any]) -> Tensor:
        """`[B]`, the place in `names` of each row's corpus."""
        return _entry(sample, CORPUS)

    def _load_and_mark(self, split: str, *args: Any, **kwargs: Any) -> Any:
        # A dataset and its collater refer to each other, which would keep an old shard in memory.
        _unmark(self._task.datasets.get(split))
        result = self._load(split, *args, **kwargs)
        self._mark(split)
        return result

    def _mark(self, split: str) -> None:
        if split != self._train_subset and not self._by_corpus:
            return
        dataset, task = self._task.datasets[split], self._task
        if origins.is_multilingual(task) and (names := origins.pair_names(task, split, dataset)):
            _mark_pairs(dataset, self._table(split, names))
        elif shards := origins.shards_of(split, dataset):
            table = self._table(split, shards.names, int(shards.lines.sum()))
            dataset.collater = ById(dataset, table, shards.locate)
        elif not origins.has_corpora(task) and (found := origins.kept_lines(dataset)):
            dataset.collater = ById(dataset, self._table(split, [split], *found), None)
        else:
            raise ValueError(
                f"{type(task).__name__} loads {split} as a {type(dataset).__name__}, whose ids do "
                "not say where a row is from; --sentence-weights needs one corpus, and "
                "--corpus-weights and --report-by-corpus those of fairseq's translation tasks"
            )

    def _table(
        self, split: str, names: Sequence[str], lines: int = 0, kept: np.ndarray | None = None
    ) -> Table:
        self.names += [name for name in names if name not in self.names]
        places = np.array([self.names.index(name) for name in names], np.int64)
        if split != self._train_subset:
            return Table(places, np.ones(len(names)))
        for name in self._by_name:
            if name not in names:
                raise ValueError(
                    f"--corpus-weights names {name!r}, but the training data has {', '.join(names)}"
                )
        weights = np.array([self._by_name.get(name, 1.0) for name in names])
        if not weights.any():
            raise ValueError("every weight in --corpus-weights is 0, so nothing would be trained")
        if not self._file:
            return Table(places, weights)
        by_line = read_weights(Path(self._file), lines, " with ".join(names))
        return Table(places, weights, by_line if kept is None else by_line[kept])


def _unmark(dataset: Any) -> None:
    zipped = isinstance(dataset, RoundRobinZipDatasets)
    for part in dataset.datasets.values() if zipped else [dataset]:
        if isinstance(getattr(part, "collater", None), ById):
            del part.collater


def _mark_pairs(dataset: Any, table: Table) -> None:
    if isinstance(dataset, RoundRobinZipDatasets):
        for number, part in enumerate(dataset.datasets.values()):
            own = slice(number, number + 1)
            part.collater = ById(part, Table(table.places[own], table.weights[own]), None)
        return
    if isinstance(dataset, ConcatDataset):
        dataset.datasets = [Numbered(part, number) for number, part in enumerate(dataset.datasets)]
    dataset.collater = ByPart(dataset, table, None)


def _entry(sample: Mapping[str, Any], key: str) -> Tensor:
    if key not in sample or len(sample[key]) != len(sample["target"]):
        raise ValueError(
            "this batch does not say where its rows are from, so --sentence-weights, "
            "--corpus-weights and --report-by-corpus cannot work: the task has made it anew, or "
            "made it before the criterion was built"
        )
    return sample[key]

"""Having a task's datasets mark their batches, whenever it loads one."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from fairseq.data import ConcatDataset, RoundRobinZipDatasets
from torch import Tensor

from ...files.weights import read_weights
from . import origins
from .collaters import CORPUS, WEIGHT, ById, ByPart, EachLineOnce, Numbered, RowMarks

_NO_LINES = (
    "--sentence-weights does not work with {task}, since {reason}; a translation task can weigh "
    "whole shards or language pairs with --corpus-weights"
)
_in_use: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def weights_in_use(task: Any) -> str:
    """Those of its training data, in words that change if any weight does. Empty if it has none."""
    return _in_use.get(task, "")


class Corpora:
    """Says of each row of a task's batches which corpus it is from, and what it weighs.

    Build it before the task makes its batches, as in a criterion's `__init__`.

    Args:
        train_subset: the split that has weights.
        sentence_weights: a file with a number for each line of that split, through all its shards
            and language pairs.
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
            self._mark(split, split == train_subset)

    def weights(self, sample: Mapping[str, Any]) -> Tensor:
        """`[B]`, each training row's. A dummy batch may be a validation batch, and have none."""
        return _entry(sample, WEIGHT).float()

    def of(self, sample: Mapping[str, Any]) -> Tensor:
        """`[B]`, the place in `names` of each row's corpus; -1 if it only fills the batch."""
        return _entry(sample, CORPUS)

    def _load_and_mark(self, split: str, *args: Any, **kwargs: Any) -> Any:
        # A dataset and its collater refer to each other, which would keep an old shard in memory.
        _unmark(self._task.datasets.get(split))
        result = self._load(split, *args, **kwargs)
        # To validate on the training split, fairseq loads it without its further shards.
        self._mark(split, split == self._train_subset and kwargs.get("combine") is not False)
        return result

    def _mark(self, split: str, training: bool) -> None:
        if not (training or self._by_corpus):
            return
        dataset, task, table = (
            self._task.datasets[split],
            self._task,
            partial(self._table, training),
        )
        if origins.is_multilingual(task) and (pairs := origins.pairs_of(task, split, dataset)):
            lines = origins.pair_lines(split, pairs.values()) if training and self._file else None
            if training and self._file and not lines:
                reason = "a language pair's ids are not known to be line numbers"
                raise ValueError(_NO_LINES.format(task=type(task).__name__, reason=reason))
            own = table(list(pairs), int(lines.starts[-1]) if lines else 0)
            _mark_pairs(dataset, own._replace(pair_lines=lines))
            if not training and type(dataset) is RoundRobinZipDatasets:
                dataset.__class__ = EachLineOnce
        elif shards := origins.shards_of(split, dataset):
            dataset.collater = ById(
                dataset, table(shards.names, int(shards.lines.sum())), shards.locate
            )
        elif not origins.has_corpora(task) and (found := origins.kept_lines(dataset)):
            dataset.collater = ById(dataset, table([split], *found), None)
        else:
            raise ValueError(
                f"{type(task).__name__} loads {split} as a {type(dataset).__name__}, whose ids do "
                "not say where a row is from; --sentence-weights needs one corpus, and "
                "--corpus-weights and --report-by-corpus those of fairseq's translation tasks"
            )

    def _table(
        self, training: bool, names: Sequence[str], lines: int = 0, kept: np.ndarray | None = None
    ) -> RowMarks:
        self.names += [name for name in names if name not in self.names]
        places = np.array([self.names.index(name) for name in names], np.int64)
        if not training:
            return RowMarks(places)
        for name in self._by_name:
            if name not in names:
                raise ValueError(
                    f"--corpus-weights names {name!r}, but the training data has {', '.join(names)}"
                )
        weights = np.array([self._by_name.get(name, 1.0) for name in names])
        if not weights.any():
            raise ValueError("every weight in --corpus-weights is 0, so nothing would be trained")
        parts = [f"corpus weights {self._by_name}"] if self._by_name else []
        by_line = None
        if self._file:
            by_line = read_weights(Path(self._file), lines, " with ".join(names))
            parts.append(
                f"{len(by_line):,} sentence weights with the mean {by_line.mean(dtype=float):.4g} "
                f"(checksum {hashlib.sha256(by_line.data).hexdigest()[:8]})"
            )
            by_line = by_line if kept is None else by_line[kept]
        _in_use[self._task] = ", and ".join(parts)
        return RowMarks(places, weights, by_line)


def _unmark(dataset: Any) -> None:
    zipped = isinstance(dataset, RoundRobinZipDatasets)
    for part in dataset.datasets.values() if zipped else [dataset]:
        if isinstance(getattr(part, "collater", None), ById):
            del part.collater


def _in_pair(number: int, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.full_like(ids, number), ids


def _mark_pairs(dataset: Any, table: RowMarks) -> None:
    if isinstance(dataset, RoundRobinZipDatasets):
        for number, part in enumerate(dataset.datasets.values()):
            part.collater = ById(part, table, partial(_in_pair, number))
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

"""What a task's datasets know of a reference beyond its tokens: its words and its language."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fairseq.data import AddTargetDataset, ConcatDataset, LanguagePairDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset
from fairseq.data.indexed_dataset import IndexedDataset

from ...compat.older import settings_of, speech_target, transcript
from ..corpora import is_multilingual, pairs_of
from .originals import original_lines
from .targets import tagged_language

logger = logging.getLogger(__name__)

_MOST_COUNTED = 10_000
_LINES_SEEN = 1000


class Line(NamedTuple):
    """A target as a dataset has it: as `words`, or else as `tokens` of a binarised `corpus`."""

    language: str
    words: Sequence[str] | None = None
    text: str | None = None
    """From before the dataset's own tokenisers, if it has any."""
    corpus: Any = None
    number: int = 0
    dictionary: Any = None
    """The dataset's own, if it has one."""


class Excerpt(NamedTuple):
    """Some targets in one language."""

    dictionary: Any
    lines: list[list[int]]


def _lines_at(dataset: Any, index: int, language: str) -> Iterator[Line]:
    """The targets that a batch would give this id."""
    if isinstance(dataset, LanguagePairDataset):
        if dataset.tgt is not None and index < len(dataset):
            yield _line_of_text(dataset.tgt, index, language)._replace(dictionary=dataset.tgt_dict)
    elif isinstance(dataset, SpeechToTextDataset):
        if dataset.tgt_texts is not None and index < len(dataset):
            is_raw = dataset.bpe_tokenizer or dataset.pre_tokenizer
            yield Line(
                (dataset.tgt_langs and dataset.tgt_langs[index]) or language,
                speech_target(dataset, index).split(),
                dataset.tgt_texts[index] if is_raw else None,
            )
    elif isinstance(dataset, AddTargetDataset):
        if index < len(dataset) and isinstance(label := transcript(dataset, index), str):
            yield Line(language, label.split())
    elif hasattr(dataset, "label_processors"):  # HuBERT's
        if index < len(dataset):
            yield Line(language, _hubert_label(dataset, index).split())
    elif dataset is not None:
        own = getattr(dataset, "__dict__", {})
        parts = own.get("datasets") or [own.get("dataset")]
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _lines_at(part, index, language)


def _hubert_label(dataset: Any, index: int) -> str:
    text = copy.copy(dataset)
    text.label_processors = None
    return text.get_label(index, 0)


def _line_of_text(corpus: Any, index: int, language: str) -> Line:
    while isinstance(corpus, ConcatDataset) or hasattr(corpus, "dataset"):
        if isinstance(corpus, ConcatDataset):
            shard, index = corpus._get_dataset_and_sample_index(index)
            corpus = corpus.datasets[shard]
        else:
            corpus = corpus.dataset
    if hasattr(corpus, "lines"):
        return Line(language, corpus.lines[index].split())
    return Line(language, corpus=corpus, number=index)


def _tokens_of(line: Line, dictionary: Any) -> list[int]:
    if line.words is not None:
        return [dictionary.index(word) for word in line.words]
    if not isinstance(line.corpus, IndexedDataset):
        return line.corpus[line.number].tolist()
    # A cached corpus has only the lines that were fetched, and workers must not share an open file.
    own = copy.copy(line.corpus)
    own.data_file = None
    return IndexedDataset.__getitem__(own, line.number).tolist()


def _within(part: Sequence[int], whole: Sequence[int]) -> bool:
    """But for the tags and the `<s>` that a task puts around a line."""
    spare = len(whole) - len(part)
    return spare <= 3 and any(whole[n : n + len(part)] == part for n in range(spare + 1))


class References:
    """Ids repeat between splits and between language pairs, so a line's tokens must fit too."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._originals: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()
        self._parts: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self._warned = False
        self.language = str(getattr(settings_of(task), "target_lang", None) or "")
        self.has_manifests = hasattr(task, "data_cfg")

    def languages(self) -> set[str]:
        """Of all the targets, as far as they are known before a batch."""
        if is_multilingual(self._task):
            return {pair.rpartition("-")[2] for pair in self._task.lang_pairs}
        loaded = self._task.datasets.values()
        parts = (part for x in loaded for part in getattr(x, "__dict__", {}).get("datasets", [x]))
        return {self.language}.union(*(getattr(part, "tgt_langs", None) or () for part in parts))

    def _datasets(self, training: bool) -> Iterator[tuple[str, Any]]:
        """Each with its language."""
        task = self._task
        # The split that was loaded last is the one that fairseq-validate reads.
        splits = list(reversed(task.datasets))
        splits.sort(key=lambda split: split.startswith("train") != training)
        for split in splits:
            dataset = task.datasets[split]
            if not is_multilingual(task):
                yield self.language, dataset
                continue
            if dataset not in self._parts:
                self._parts[dataset] = pairs_of(task, split, dataset) or {}
            yield from ((x.rpartition("-")[2], part) for x, part in self._parts[dataset].items())

    def excerpts(self) -> dict[str, Excerpt]:
        """By language, the first targets of each split. Every rank has the same, unlike a batch."""
        found: dict[str, Excerpt] = {}
        for language, dataset in self._datasets(training=False):
            for line in (x for n in range(_LINES_SEEN) for x in _lines_at(dataset, n, language)):
                dictionary = line.dictionary or self._task.target_dictionary
                if tokens := _tokens_of(line, dictionary):
                    code = tagged_language(dictionary[tokens[0]]) or line.language
                    found.setdefault(code, Excerpt(dictionary, [])).lines.append(tokens)
        return found

    def find(
        self, index: int | None, tokens: list[int], dictionary: Any, training: bool
    ) -> Line | None:
        """The line that a batch's row was made from."""
        ends = {dictionary.bos(), dictionary.eos(), dictionary.pad()}
        for language, dataset in () if index is None else self._datasets(training):
            for line in _lines_at(dataset, index or 0, language):
                own = _tokens_of(line, dictionary)
                if _within(*([x for x in side if x not in ends] for side in (own, tokens))):
                    return line
        return None

    def unknown_words(self, line: Line | None, tokens: list[int], dictionary: Any) -> list[str]:
        """What each `<unk>` of `tokens` stands for. Empty, and said in the log, if that is lost."""
        unk = dictionary.unk()
        if unk not in tokens:
            return []
        words = None if line is None else line.words
        if line is not None and words is None:
            words = self._text_of(line.corpus, dictionary).get(line.number, "").split()
        if words is None and not self._warned:
            self._warned = True
            logger.warning(
                f"{tokens.count(unk) / len(tokens):.2%} of a reference's tokens are unknown, and "
                f"{type(self._task).__name__} does not say what they were. Each counts as one "
                "wrong character, so the scores are not those of the real text"
            )
        return [word for word in words or () if dictionary.index(word) == unk]

    def _text_of(self, corpus: Any, dictionary: Any) -> dict[int, str]:
        if corpus not in self._originals:
            stem = Path(getattr(corpus, "_path", None) or getattr(corpus, "path", "the corpus"))
            self._originals[corpus] = original_lines(stem, corpus, dictionary)
            if not self._originals[corpus]:
                logger.warning(
                    f"{_unknown_share(corpus, dictionary):.2%} of the tokens of {stem} are "
                    "unknown, and the text that it was made from is not found. Each counts as one "
                    "wrong character, so the scores are not those of the real text; copy that "
                    f"text to {stem}"
                )
        return self._originals[corpus]


def _unknown_share(corpus: Any, dictionary: Any) -> float:
    lines = [corpus[n] for n in range(0, len(corpus), len(corpus) // _MOST_COUNTED + 1)]
    unknown = sum(int((line == dictionary.unk()).sum()) for line in lines)
    return unknown / max(1, sum(len(line) - 1 for line in lines))

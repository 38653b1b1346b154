"""What the ids of fairseq's datasets mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import ConcatDataset, LanguagePairDataset, RoundRobinZipDatasets
from fairseq.data.transform_eos_lang_pair_dataset import TransformEosLangPairDataset

from ...compat.older import settings_of
from ..model import class_names_of

_MULTILINGUAL = {"MultilingualTranslationTask", "TranslationMultiSimpleEpochTask"}
_BY_LINE = {"SentencePredictionTask", "AudioPretrainingTask", "HubertPretrainingTask"}
_BY_BLOCK = {"LanguageModelingTask", "MaskedLMTask"}


class Shards(NamedTuple):
    """A dataset that runs through each of its shards, perhaps several times, in turn."""

    names: list[str]
    lines: np.ndarray
    ends: np.ndarray
    """The id after each shard's last."""

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each id's shard, and its line in all the shards together."""
        shard = self.ends.searchsorted(ids, side="right")
        first_id, first_line = np.r_[0, self.ends][shard], np.r_[0, self.lines.cumsum()][shard]
        return shard, first_line + (ids - first_id) % self.lines[shard]


class PairLines(NamedTuple):
    """The lines of several language pairs, numbered through one pair after another."""

    shards: list[Shards]

    @property
    def starts(self) -> np.ndarray:
        """Each pair's first line, and then the count of all."""
        return np.cumsum([0, *(pair.lines.sum() for pair in self.shards)])

    def locate(self, pairs: np.ndarray, ids: np.ndarray) -> np.ndarray:
        lines = self.starts[pairs]
        for pair in np.unique(pairs):
            lines[pairs == pair] += self.shards[pair].locate(ids[pairs == pair])[1]
        return lines


def _inner(dataset: Any, wanted: Callable[[Any], bool]) -> Any:
    while dataset is not None and not wanted(dataset):
        dataset = getattr(dataset, "dataset", None)
    return dataset


def _without_lone_concat(dataset: Any) -> Any:
    """An older copy of fairseq joins even a single speech corpus."""
    is_lone = isinstance(dataset, ConcatDataset) and list(dataset.sample_ratios) == [1]
    return dataset.datasets[0] if is_lone else dataset


def is_multilingual(task: Any) -> bool:
    return bool(_MULTILINGUAL.intersection(class_names_of(task)))


def is_round_robin(task: Any) -> bool:
    return "MultilingualTranslationTask" in class_names_of(task)


def has_corpora(task: Any) -> bool:
    return is_multilingual(task) or "TranslationTask" in class_names_of(task)


def obstacle_to_lines(task: Any) -> str | None:
    """Why the task's ids do not say which line of one corpus a row is, if they do not."""
    names, cfg = set(class_names_of(task)), settings_of(task)
    if names & _BY_BLOCK and str(cfg.sample_break_mode) != "eos":
        return "a row is a block of several lines, unless --sample-break-mode is eos"
    if not names & {"TranslationTask", "SpeechToTextTask", *_MULTILINGUAL, *_BY_LINE, *_BY_BLOCK}:
        return "its ids are not known to be line numbers"
    folders = [cfg.data, *(getattr(cfg, "extra_data", None) or {}).values()]
    return "its data folders take turns" if any(":" in str(x) for x in folders) else None


def shards_of(split: str, dataset: Any) -> Shards | None:
    """None if the dataset is not of the kind that `translation` loads."""
    if type(dataset) is not LanguagePairDataset:
        return None
    joined = _inner(dataset.src, lambda part: isinstance(part, ConcatDataset))
    if joined is None:
        return Shards([split], np.array([len(dataset)]), np.array([len(dataset)]))
    names = [f"{split}{number or ''}" for number in range(len(joined.datasets))]
    return Shards(names, np.array(joined.real_sizes), np.array(joined.cumulative_sizes))


def kept_lines(dataset: Any) -> tuple[int, np.ndarray | None] | None:
    """How many lines a dataset of one file had and, if it left some out, those that it kept."""
    if isinstance(_without_lone_concat(dataset), ConcatDataset):
        return None
    audio = _inner(dataset, lambda part: hasattr(part, "skipped_indices"))
    if audio is None or not audio.skipped_indices:
        return len(dataset), None
    lines = len(dataset) + len(audio.skipped_indices)
    return lines, np.setdiff1d(np.arange(lines), list(audio.skipped_indices))


def pairs_of(task: Any, split: str, dataset: Any) -> dict[str, Any] | None:
    """The parts in `dataset.datasets`. None if it is not of a multilingual task's kinds."""
    if isinstance(dataset, RoundRobinZipDatasets):
        return dict(dataset.datasets)
    if not hasattr(task, "data_manager") or not hasattr(dataset, "datasets"):
        return None
    if (keys := getattr(dataset, "keys", None)) is None:
        keys = [part["key"] for part in task.data_manager.get_split_data_param_list(split, 1)]
    return {key.removeprefix("main:"): x for key, x in zip(keys, dataset.datasets, strict=True)}


def pair_lines(split: str, pairs: Iterable[Any]) -> PairLines | None:
    """None if a pair is not of the kind that `translation` loads, as back-translation's is not."""
    inside = (_inner(x, lambda y: not isinstance(y, TransformEosLangPairDataset)) for x in pairs)
    shards = [shards_of(split, pair) for pair in inside]
    return PairLines([x for x in shards if x]) if all(shards) else None


def audio_of(dataset: Any) -> Any:
    """The dataset that has the files, inside those that add labels."""
    return _inner(_without_lone_concat(dataset), lambda part: not hasattr(part, "dataset"))


def file_name(dataset: Any, index: int) -> str | None:
    """Of a clip. None if the dataset is not one of audio files."""
    audio = audio_of(dataset)
    if hasattr(audio, "fnames"):
        name = audio.fnames[index]
        name = name.as_py() if hasattr(name, "as_py") else name
        return audio.text_compressor.decompress(name) if hasattr(audio, "text_compressor") else name
    names = getattr(audio, "audio_names", None) or getattr(audio, "audio_paths", None)
    return names and names[index]

"""What the ids of fairseq's datasets mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import ConcatDataset, LanguagePairDataset, RoundRobinZipDatasets

from ..model import class_names_of

_MULTILINGUAL = {"MultilingualTranslationTask", "TranslationMultiSimpleEpochTask"}
_BY_LINE = {"SentencePredictionTask", "AudioFinetuningTask", "HubertPretrainingTask"}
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


def _inner(dataset: Any, wanted: Callable[[Any], bool]) -> Any:
    while dataset is not None and not wanted(dataset):
        dataset = getattr(dataset, "dataset", None)
    return dataset


def is_multilingual(task: Any) -> bool:
    return bool(_MULTILINGUAL.intersection(class_names_of(task)))


def has_corpora(task: Any) -> bool:
    return is_multilingual(task) or "TranslationTask" in class_names_of(task)


def obstacle_to_lines(task: Any) -> str | None:
    """Why the task's ids do not say which line of one corpus a row is, if they do not."""
    names, cfg = set(class_names_of(task)), getattr(task, "args", None) or task.cfg
    if is_multilingual(task):
        return "its ids start anew in each language pair"
    if names & _BY_BLOCK and str(cfg.sample_break_mode) != "eos":
        return "a row is a block of several lines, unless --sample-break-mode is eos"
    if not names & {"TranslationTask", "SpeechToTextTask", *_BY_LINE, *_BY_BLOCK}:
        return "its ids are not known to be line numbers"
    return "its data folders take turns" if ":" in str(cfg.data) else None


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
    if isinstance(dataset, ConcatDataset):
        return None
    audio = _inner(dataset, lambda part: hasattr(part, "skipped_indices"))
    if audio is None or not audio.skipped_indices:
        return len(dataset), None
    lines = len(dataset) + len(audio.skipped_indices)
    return lines, np.setdiff1d(np.arange(lines), list(audio.skipped_indices))


def pair_names(task: Any, split: str, dataset: Any) -> list[str] | None:
    """Of the parts in `dataset.datasets`. None if it is not of a multilingual task's kinds."""
    if isinstance(dataset, RoundRobinZipDatasets):
        return list(dataset.datasets)
    if not hasattr(task, "data_manager") or not hasattr(dataset, "datasets"):
        return None
    if (keys := getattr(dataset, "keys", None)) is None:
        keys = [part["key"] for part in task.data_manager.get_split_data_param_list(split, 1)]
    return [key.removeprefix("main:") for key in keys]


def audio_of(dataset: Any) -> Any:
    """The dataset that has the files, inside those that add labels."""
    return _inner(dataset, lambda part: not hasattr(part, "dataset"))


def file_name(dataset: Any, index: int) -> str | None:
    """Of a clip. None if the dataset is not one of audio files."""
    audio = audio_of(dataset)
    if hasattr(audio, "text_compressor") and hasattr(audio, "fnames"):
        name = audio.fnames[index]
        return audio.text_compressor.decompress(name.as_py() if hasattr(name, "as_py") else name)
    names = getattr(audio, "audio_names", None) or getattr(audio, "audio_paths", None)
    return names and names[index]

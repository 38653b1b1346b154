"""A split of a checkpoint's data, loaded so that each row is one line, whole and unchanged."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fairseq import utils
from fairseq.models import FairseqMultiModel

from ...adapters.corpora import is_multilingual, pairs_of
from ...adapters.model import Trained, class_names_of
from ...compat.older import settings_of
from ...files import InputError

_LINE_BY_LINE = {
    "upsample_primary": 1,
    "num_batch_buckets": 0,
    "sample_break_mode": "eos",
    "pad_to_fixed_bsz": False,
    "pad_to_fixed_length": False,
    "min_sample_size": None,
    "max_sample_size": None,
    "max_keep_size": None,
}
_TASKS = {"TranslationTask", "SpeechToTextTask", "LanguageModelingTask"}
# For these, the setting that says that there are transcripts.
_AUDIO_TASKS = {"AudioPretrainingTask": "labels", "HubertPretrainingTask": "fine_tuning"}


class Part(NamedTuple):
    """A language pair, or else the whole split, whose `name` is empty."""

    name: str
    dataset: Any
    model: Any
    max_positions: Any


def load_trained(checkpoint: Path, data: Path | None) -> Trained:
    trained = Trained(checkpoint, data, **_LINE_BY_LINE)
    task, kinds = trained.task, class_names_of(trained.model)
    names, settings = class_names_of(task), settings_of(task)
    transcribed = any(getattr(settings, _AUDIO_TASKS[x]) for x in _AUDIO_TASKS.keys() & names)
    known = transcribed or is_multilingual(task) or _TASKS.intersection(names)
    if not known or "FairseqNATModel" in kinds:
        instead = "use `fairseq-ext predict --output-prob`"
        if not trained.classification_head:
            instead = "give one that translates left to right, a language model or a recogniser"
        raise InputError(f"{checkpoint} is a {kinds[0]}, which gives no line a score; {instead}")
    return trained


def _without_augmentation(transforms: Any, split: str, is_train: bool) -> Any:
    return transforms("" if is_train else split, False)


def load_parts(trained: Trained, split: str) -> list[Part]:
    task, model, data = trained.task, trained.model, trained.data
    if "," in split or len(utils.split_paths(str(data))) > 1:
        raise InputError(f"{split} of {data} is several corpora; give one --split and one --data")
    if speech := getattr(task, "data_cfg", None):
        transforms = speech.get_feature_transforms
        speech.get_feature_transforms = partial(_without_augmentation, transforms)
    try:
        task.load_dataset(split, combine=True, epoch=1, task_cfg=trained.cfg.task)
    except (FileNotFoundError, KeyError) as error:
        raise InputError(
            f"{data} has no whole split {split!r} ({error}); give --split the name of one, such as "
            "train or valid"
        ) from None
    except AssertionError as error:
        raise InputError(f"cannot read {split} of {data}: {error}; prepare it again") from None
    dataset, parts = task.dataset(split), []
    for name, own in (pairs_of(task, split, dataset) or {"": dataset}).items():
        if getattr(getattr(own, "dataset", own), "tgt", True) is None:
            raise InputError(f"{split} of {data} has no targets to score; binarise both sides")
        own_model = model.models[name] if isinstance(model, FairseqMultiModel) else model
        limits = task.max_positions()
        limits = limits[name] if isinstance(limits, dict) else limits
        limits = utils.resolve_max_positions(limits, own_model.max_positions())
        parts.append(Part(name, own, own_model, limits))
    if not any(len(part.dataset) for part in parts):
        raise InputError(f"{split} of {data} has no lines; give another --split")
    return parts

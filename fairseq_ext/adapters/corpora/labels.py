"""Labels that do not suit their dictionary or their rate, which fairseq trains on all the same."""

from __future__ import annotations

import copy
import logging
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from fairseq.data import AddTargetDataset, LanguagePairDataset, TokenBlockDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset

from ...compat.older import class_if_any, settings_of, speech_target, transcript
from .origins import is_multilingual, pairs_of

logger = logging.getLogger(__name__)

HubertDataset = class_if_any("fairseq.data.HubertDataset")
# Lines are taken at even steps. Binarised ones may each cost a read from the disk.
_MOST_LINES, _MOST_BINARISED = 100_000, 2_000
_LOST = "(units that fairseq-preprocess replaced)"
_BEYOND = "(numbers beyond the dictionary's end)"


class Labels(NamedTuple):
    counts: Counter[str]
    dictionary: Any
    kind: Literal["text", "transcripts", "clusters"]
    name: str | None = None
    """The language, or whatever else tells these from the split's other labels."""


def _count(lines: int, units: Callable[[int], list[str]], most: int = _MOST_LINES) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in range(0, lines, lines // most + 1):
        counts.update(units(line))
    return counts


def _of_text(lines: Any, dictionary: Any) -> Labels:
    if hasattr(lines, "lines"):
        return Labels(_count(len(lines), lambda n: lines.lines[n].split()), dictionary, "text")

    def units(line: int) -> list[str]:
        item = lines[line]
        ids = item.flatten().tolist() if torch.is_tensor(item) and item.dtype == torch.long else []
        return [
            _LOST if x == dictionary.unk() else dictionary[x] if x < len(dictionary) else _BEYOND
            for x in ids
            if x >= dictionary.unk()
        ]

    return Labels(_count(len(lines), units, _MOST_BINARISED), dictionary, "text")


def _of_hubert(dataset: Any, place: int) -> Labels:
    text = copy.copy(dataset)
    text.label_processors = None
    counts = _count(len(text), lambda line: text.get_label(line, place).split())
    dictionary = getattr(dataset.label_processors[place], "dictionary", None)
    paths = getattr(dataset, "label_paths", ())
    name = Path(paths[place]).suffix[1:] if len(paths) > 1 else None
    if text.label_rates[place] <= 0:
        return Labels(counts, dictionary, "transcripts", name)
    _check_rate(text, place, paths[place] if paths else "the data")
    return Labels(counts, dictionary, "clusters", name)


def _check_rate(text: Any, place: int, source: str) -> None:
    """By the median, so that a few bad clips are left to fairseq's own warnings."""
    rate = text.label_rates[place]
    clips = [
        (len(text.get_label(line, place).split()), text.sizes[line] / text.sample_rate)
        for line in range(0, len(text), len(text) // _MOST_BINARISED + 1)
    ]
    found = statistics.median(count / seconds for count, seconds in clips)
    gap = statistics.median(abs(count / rate - seconds) for count, seconds in clips)
    # A clip loses a frame or two at its ends, for which fairseq allows 0.1 seconds.
    if gap > 0.1 and abs(found / rate - 1) > 0.05:
        raise ValueError(
            f"{source} has {found:.3g} labels for each second of audio, but label_rate is "
            f"{rate:g}, so frames would get the labels of other frames; give the labels' own rate "
            "as --label-rate (model.label_rate and task.label_rate), and check the sample_rate"
        )


def _labels(dataset: Any, task: Any, pair: str | None = None) -> Iterator[Labels]:
    if isinstance(dataset, AddTargetDataset):
        if dictionary := getattr(dataset.process_label, "dictionary", None):
            counts = _count(len(dataset), lambda line: transcript(dataset, line).split())
            yield Labels(counts, dictionary, "transcripts")
    elif isinstance(dataset, HubertDataset):
        yield from (_of_hubert(dataset, n) for n in range(len(dataset.label_processors or ())))
    elif isinstance(dataset, SpeechToTextDataset):
        if dataset.tgt_texts is not None:
            counts = _count(len(dataset), lambda n: speech_target(dataset, n).split(), 10_000)
            yield Labels(counts, dataset.tgt_dict, "text", getattr(dataset, "split", None))
    elif isinstance(dataset, LanguagePairDataset):
        sides = (dataset.src, dataset.src_dict), (dataset.tgt, dataset.tgt_dict)
        for (lines, dictionary), name in zip(sides, _languages(task, pair), strict=True):
            if lines is not None and dictionary is not None:
                yield _of_text(lines, dictionary)._replace(name=name)
    elif isinstance(dataset, TokenBlockDataset):
        if (dictionary := vars(task).get("dictionary")) is not None:
            yield _of_text(dataset.dataset, dictionary)
    else:
        own = getattr(dataset, "__dict__", {})
        parts = own.get("datasets") or own.get("defn") or [own.get("dataset")]
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            if part is not None:
                yield from _labels(part, task, pair)


def _languages(task: Any, pair: str | None) -> list[str]:
    if pair:
        languages = pair.split("-") if pair.count("-") == 1 else ("the source", "the target")
        return [f"{language} of {pair}" for language in languages]
    settings = settings_of(task)
    return [getattr(settings, f"{x}_lang", None) or f"the {x}" for x in ("source", "target")]


def _labels_of_split(task: Any, split: str) -> Iterator[Labels]:
    dataset = task.datasets.get(split)
    pairs = pairs_of(task, split, dataset) if is_multilingual(task) else None
    for pair, part in pairs.items() if pairs else [(None, dataset)]:
        yield from _labels(part, task, pair)


def _is_wrong(labels: Labels, unknown: Counter[str], training: bool) -> bool:
    """Cutting a vocabulary leaves out its rarest units, and keeps ones that do occur."""
    known = sorted(count for unit, count in labels.counts.items() if unit not in unknown)
    share, (unit, commonest) = unknown.total() / labels.counts.total(), unknown.most_common(1)[0]
    if _BEYOND in unknown:
        return True
    if labels.kind == "text":
        entries = sum(not x.startswith("madeupword") for x in labels.dictionary.symbols[4:])
        unused = share > 0.5 and len(known) < entries / 10
        return training and (unused or (unit != _LOST and commonest > max(known, default=0)))
    if "|" in unknown:
        return True
    if not training:
        return share > 0.5
    is_cut = labels.kind == "transcripts" and known and commonest <= known[len(known) // 4]
    return share > 0.05 and not is_cut


def check_labels(task: Any, split: str, training: bool) -> None:
    """Raise if they show the dictionary or `label_rate` to be wrong. Else log those unknown."""
    said = set()
    for labels in _labels_of_split(task, split):
        counts, known = labels.counts, getattr(labels.dictionary, "indices", labels.counts)
        if not (unknown := Counter({x: count for x, count in counts.items() if x not in known})):
            continue
        units = (f"{unit} {count / counts.total():.2%}" for unit, count in unknown.most_common(8))
        where = split if labels.name in (None, split) else f"{split} in {labels.name}"
        found = (
            f"the dictionary lacks {unknown.total() / counts.total():.2%} of the labels of {where} "
            f"({unknown.total():,} of the {counts.total():,} read), which become <unk>: "
            + ", ".join(units)
        )
        if _is_wrong(labels, unknown, training):
            raise ValueError(
                f"{found}. So it is the wrong dictionary: give the one that suits these labels, in "
                "their case and with their word boundary, or add the units to it"
            )
        if found not in said:
            said.add(found)
            logger.log(logging.INFO if labels.kind == "text" else logging.WARNING, found)

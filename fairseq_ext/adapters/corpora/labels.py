"""Labels that the dictionary lacks, which fairseq trains on as <unk> without a word."""

from __future__ import annotations

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from fairseq.data import AddTargetDataset, LanguagePairDataset, TokenBlockDataset
from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset

from ...compat.older import class_if_any, speech_target, transcript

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
    return Labels(counts, dictionary, "clusters" if text.label_rates[place] > 0 else "transcripts")


def _labels(dataset: Any, task: Any) -> Iterator[Labels]:
    if isinstance(dataset, AddTargetDataset):
        if dictionary := getattr(dataset.process_label, "dictionary", None):
            counts = _count(len(dataset), lambda line: transcript(dataset, line).split())
            yield Labels(counts, dictionary, "transcripts")
    elif isinstance(dataset, HubertDataset):
        yield from (_of_hubert(dataset, n) for n in range(len(dataset.label_processors or ())))
    elif isinstance(dataset, SpeechToTextDataset):
        if dataset.tgt_texts is not None:
            counts = _count(len(dataset), lambda n: speech_target(dataset, n).split(), 10_000)
            yield Labels(counts, dataset.tgt_dict, "text")
    elif isinstance(dataset, LanguagePairDataset):
        for lines, dictionary in ((dataset.src, dataset.src_dict), (dataset.tgt, dataset.tgt_dict)):
            if lines is not None and dictionary is not None:
                yield _of_text(lines, dictionary)
    elif isinstance(dataset, TokenBlockDataset):
        if (dictionary := vars(task).get("dictionary")) is not None:
            yield _of_text(dataset.dataset, dictionary)
    else:
        own = getattr(dataset, "__dict__", {})
        parts = own.get("datasets") or own.get("defn") or [own.get("dataset")]
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            if part is not None:
                yield from _labels(part, task)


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
    """Raise if they show that the dictionary is the wrong one. Else count them in the log."""
    said = set()
    for labels in _labels(task.datasets.get(split), task):
        counts, known = labels.counts, getattr(labels.dictionary, "indices", labels.counts)
        if not (unknown := Counter({x: count for x, count in counts.items() if x not in known})):
            continue
        units = (f"{unit} {count / counts.total():.2%}" for unit, count in unknown.most_common(8))
        found = (
            f"the dictionary lacks {unknown.total() / counts.total():.2%} of the labels of {split} "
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

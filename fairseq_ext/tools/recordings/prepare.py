"""The command: manifests, labels and a dictionary, and an account of what it did."""

from __future__ import annotations

import os
import random
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import category

from tqdm import tqdm

from ...files import InputError
from ..commands import check_data_folder
from ..files.atomic import atomic_folder
from ..files.audio import BadClip
from ..files.columns import Columns
from ..files.predictions import tsv_line
from ..files.table import Reading, Row, Table
from ..transcription.spelling import Spelling
from .clips import Root, find_root, fit_clip
from .start import Start, ctc_command, pretrained_start, untrained_start

_USUAL_TRANSCRIPTS = ("sentence", "transcript", "transcription", "text")
_MOST_HELD_OUT, _MOST_NAMED = 1000, 20
# Clips are converted this many at a time, so that an interruption need not wait for the rest.
_AT_ONCE = 64


class Listing(NamedTuple):
    table: Path
    root: Root
    rows: list[Row]


class Utterance(NamedTuple):
    name: str
    samples: int
    labels: str


class LeftOut(NamedTuple):
    table: Path
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.table}, line {self.line}: {self.reason}"


def _source(table: Table, root: Path | None) -> Listing:
    rows = list(table)
    if not (names := [row.label for row in rows if row.label]):
        raise InputError(f"{table.path} has no rows that name a clip")
    table.require_texts()
    return Listing(table.path, find_root(table.path, names, root), rows)


def _utterances(
    split: str, source: Listing, start: Start, spelling: Spelling, limit: float, folder: Path
) -> Iterator[Utterance | LeftOut]:
    # Leaving out the hard clips of a test set would flatter its error rates.
    max_seconds = None if split == "test" else limit

    def fit(row: Row, labels: str) -> Utterance | LeftOut:
        if not row.label:
            return LeftOut(source.table, row.line, "it names no clip")
        path, stem = source.root.locate(row.label), f"audio/{split}/{row.line}"
        try:
            return Utterance(*fit_clip(path, labels, start, max_seconds, folder, stem), labels)
        except BadClip as fault:
            return LeftOut(source.table, row.line, str(fault))

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for first in range(0, len(source.rows), _AT_ONCE):
            rows = source.rows[first : first + _AT_ONCE]
            yield from pool.map(fit, rows, [spelling(row.texts[0]) for row in rows])


def _named(left_out: Sequence[LeftOut]) -> str:
    more = len(left_out) - _MOST_NAMED
    lines = [*left_out[:_MOST_NAMED], f"and {more:,} more"] if more > 0 else left_out
    return "".join(f"\n  {line}" for line in lines)


def _hold_out(train: list[Utterance], table: Path) -> dict[str, list[Utterance]]:
    if len(train) < 2:
        raise InputError(f"{table} has one usable clip, and none to validate on; give --valid")
    count = min(max(1, len(train) // 10), _MOST_HELD_OUT)
    held = set(random.Random(0).sample(range(len(train)), count))
    return {
        "train": [x for place, x in enumerate(train) if place not in held],
        "valid": [x for place, x in enumerate(train) if place in held],
    }


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def _letters(utterances: Sequence[Utterance]) -> Counter[str]:
    return Counter(letter for utterance in utterances for letter in utterance.labels.split())


def _listed(counts: Mapping[str, int]) -> str:
    shown = [
        f"{x if x.isprintable() else f'U+{ord(x):04X}'} ({count:,})"
        for x, count in Counter(counts).most_common(30)
    ]
    return " ".join(shown) + (f" and {len(counts) - 30:,} more" if len(counts) > 30 else "")


def _account(start: Start, spelling: Spelling, splits: Mapping[str, list[Utterance]]) -> list[str]:
    """What became of the audio and of the transcripts."""
    utterances = [x for split in splits.values() for x in split]
    converted = sum(not os.path.isabs(x.name) for x in utterances)
    trained, everywhere = _letters(splits["train"]), _letters(utterances)
    new = {x: count for x, count in trained.items() if x not in start.letters}
    unseen = {x: n for x, n in everywhere.items() if x not in trained and x not in start.letters}
    unspoken = {x: n for x, n in trained.items() if x != "|" and category(x)[0] in "NS"}
    case = "kept" if spelling.case == "mixed" else f"made {spelling.case}"
    if start.letters:
        head = f"the model's head keeps its {len(start.letters)}"
        head += f", and gains rows for {_listed(new)}" if new else ""
    else:
        head = f"{len(new)}, for a new CTC head"
    lines = {
        "Audio": f"{converted:,} converted to one channel at {start.rate} Hz, "
        f"{len(utterances) - converted:,} used where they are",
        "Case": f"{case}, as the model's letters are" if start.letters else case,
        "Punctuation": f"removed {_listed(spelling.removed) or 'none'}",
        "Letters": head,
        "Kept, but better spelled out": _listed(unspoken),
        "Not in training, so never written": _listed(unseen),
        "Model": ""
        if start.is_trained
        else "small and untrained; --pretrained needs far less audio",
    }
    return [f"{topic}: {text}" for topic, text in lines.items() if text]


def prepare_recordings(
    tables: Mapping[str, Path],
    output: Path,
    audio_column: str,
    *,
    text_column: str | None = None,
    audio_root: Path | None = None,
    pretrained: Path | None = None,
    max_seconds: float = 30,
    **reading: Any,
) -> tuple[str, str]:
    """`tables` starts with "train". Returns an account of what was done, and the next command."""
    if not max_seconds > 0:
        raise InputError(f"--max-seconds must be greater than 0, got {max_seconds}")
    check_data_folder(output)
    texts = tuple((name,) for name in ([text_column] if text_column else _USUAL_TRANSCRIPTS))
    columns = Columns(texts, (audio_column,), label_required=True, label_kind="audio")
    sources = {
        split: _source(Table(path, columns, Reading(**reading)), audio_root)
        for split, path in tables.items()
    }
    final, splits, left_out = output.resolve(), {}, list[LeftOut]()
    # Never in place of an earlier folder: checkpoints need the numbering that they were trained on.
    with atomic_folder(output) as folder:
        start = pretrained_start(pretrained) if pretrained else untrained_start(folder, final)
        transcripts = "".join(row.texts[0] for source in sources.values() for row in source.rows)
        spelling = Spelling(start.letters, Counter(transcripts) + Counter(start.letters))
        for split, source in sources.items():
            fitting = _utterances(split, source, start, spelling, max_seconds, folder)
            fitted = list(
                tqdm(fitting, f"Reading {split}", len(source.rows), unit="clip", mininterval=1)
            )
            splits[split] = [x for x in fitted if isinstance(x, Utterance)]
            faults = [x for x in fitted if isinstance(x, LeftOut)]
            if len(faults) > len(splits[split]):
                raise InputError(
                    f"{len(faults):,} of the {len(fitted):,} clips of {source.table} cannot be "
                    f"used, so nothing was written:{_named(faults)}"
                )
            left_out += faults
        if "valid" not in splits:
            splits = _hold_out(splits.pop("train"), tables["train"]) | splits
        for split, utterances in splits.items():
            rows = (f"{x.name}\t{x.samples}" for x in utterances)
            _write_lines(folder / f"{split}.tsv", [str(final), *rows])
            _write_lines(folder / f"{split}.ltr", (x.labels for x in utterances))
        counts = _letters(splits["train"])
        letters = dict.fromkeys([*start.letters, *(x for x, _ in counts.most_common())])
        _write_lines(folder / "dict.ltr.txt", (f"{x} {counts[x]}" for x in letters))
        if left_out:
            cells = ({name: str(cell) for name, cell in x._asdict().items()} for x in left_out)
            _write_lines(folder / "left_out.tsv", ["table\tline\treason", *map(tsv_line, cells)])

    samples = {split: sum(x.samples for x in utterances) for split, utterances in splits.items()}
    sizes = ", ".join(
        f"{len(splits[split]):,} {split} clips ({count / start.rate / 60:,.1f} min)"
        for split, count in samples.items()
    )
    account = [f"Wrote {output}: {sizes}", *_account(start, spelling, splits)]
    if "valid" not in tables:
        account.append(
            f"Validation: drawn from {tables['train']}; for other speakers, give --valid"
        )
    if left_out:
        account.append(
            f"Left out {len(left_out):,}, as {output}/left_out.tsv lists:{_named(left_out)}"
        )
    longest = max(x.samples for split in ("train", "valid") for x in splits[split])
    folders = shlex.quote(str(final)), shlex.quote(f"{final}-checkpoints")
    return "\n".join(account), ctc_command(*folders, start, samples["train"], longest)

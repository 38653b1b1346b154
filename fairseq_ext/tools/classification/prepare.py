"""Labelled tables become a data folder for fairseq's `sentence_prediction` task."""

from __future__ import annotations

import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fairseq.data import Dictionary

from ...files import InputError
from ...files.manifest import HUGGING_FACE_FILE, write_manifest
from ..commands import check_data_folder
from ..files.atomic import atomic_folder
from ..files.columns import Columns
from ..files.table import Reading, Table
from .binarise import binarise, token_ids
from .commands import Base, classification_command
from .labels import LabelNames
from .tokenisers import NEWEST_RULE, dictionary_tokeniser, hugging_face_tokeniser, words

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000
MAX_WORDS = 30_000


def _count_labels(table: Table, regression: bool, known: Counter[str] | None) -> Counter[str]:
    """Also checks every row. `known` are the training labels, when this is another split."""
    counts, names = Counter[str](), LabelNames(known or ())
    for row in table:
        if row.label is None:
            raise table.error(row.line, "the label is empty; give the row a label, or remove it")
        if regression:
            table.number_in(row)
        elif known is not None and names.find(row.label) is None:
            raise table.error(
                row.line,
                f"the label {row.label!r} does not occur in the training data; "
                "correct it, or add training rows that have it",
            )
        counts["" if regression else row.label] += 1
        if len(counts) > MAX_CLASSES:
            raise table.error(
                row.line,
                f"more than {MAX_CLASSES:,} labels; check --label-column, "
                "or use --regression for numbers",
            )
    if not counts:
        raise InputError(f"{table.path} has no rows")
    table.require_texts()
    if known is None and not regression and len(counts) < 2:
        raise InputError(
            f"{table.path} has only the label {next(iter(counts))!r}; at least two are needed"
        )
    return counts


def _write_dictionary(path: Path, counts: Iterable[tuple[str, int]]) -> None:
    path.write_text("".join(f"{word} {count}\n" for word, count in counts), encoding="utf-8")


def _write_vocabulary(train: Table, rows: int, path: Path) -> None:
    counts = Counter(word for row in train for text in row.texts for word in words(text))
    # Given enough text, words seen once teach the model more as examples of <unk>.
    fewest = 2 if rows >= 1000 else 1
    kept = [entry for entry in counts.most_common(MAX_WORDS) if entry[1] >= fewest]
    if not kept:
        raise InputError(
            f"no word occurs twice in the column {train.text_names[0]!r} of {train.path}, so "
            "there is nothing to learn from; name the texts with --text-column"
        )
    _write_dictionary(path, kept)


def _write_inputs(folder: Path, tables: Mapping[str, Table], base: Base | None, rows: int) -> None:
    sides = [folder / f"input{side}" for side in range(len(tables["train"].text_names))]
    for side in sides:
        side.mkdir()
    dictionary_path = sides[0] / "dict.txt"
    if base is None:
        _write_vocabulary(tables["train"], rows, dictionary_path)
        dictionary = Dictionary.load(str(dictionary_path))
        tokenise = dictionary_tokeniser(dictionary, words)
    else:
        shutil.copyfile(base.folder / "dict.txt", dictionary_path)
        shutil.copyfile(base.folder / HUGGING_FACE_FILE, folder / HUGGING_FACE_FILE)
        dictionary = Dictionary.load(str(dictionary_path))
        tokenise = hugging_face_tokeniser(folder, len(dictionary))
    # BART classifies by each text's </s>, which fairseq's own truncation would cut off.
    limit = base.max_positions // len(sides) - 2 if base and base.is_bart else None
    for index, side in enumerate(sides):
        for split, table in tables.items():
            texts = (row.texts[index] for row in table)
            ids = token_ids(texts, tokenise, limit, f"texts of {table.path}")
            binarise(side / split, ids, len(dictionary))


def _write_labels(folder: Path, tables: Mapping[str, Table], counts: Counter[str] | None) -> None:
    """`counts` is None for regression."""
    folder.mkdir()
    if counts is None:
        for split, table in tables.items():
            with (folder / f"{split}.label").open("w") as file:
                file.writelines(f"{table.number_in(row)!r}\n" for row in table)
        return
    # fairseq's dictionaries cannot hold spaces, or names such as <unk>.
    _write_dictionary(folder / "dict.txt", ((quote(name), n) for name, n in counts.most_common()))
    dictionary = Dictionary.load(str(folder / "dict.txt"))
    index, names = {name: dictionary.index(quote(name)) for name in counts}, LabelNames(counts)
    for split, table in tables.items():
        labels = ([index[names.find(row.label or "") or ""]] for row in table)
        binarise(folder / split, labels, len(dictionary))


def prepare(
    splits: Mapping[str, Path],
    output: Path,
    *,
    pretrained: Path | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    regression: bool = False,
    **reading: Any,
) -> tuple[dict[str, Any], str]:
    """`splits` starts with "train". Returns the manifest, and the command to run next."""
    check_data_folder(output)
    base = None if pretrained is None else Base(pretrained)
    columns = Columns.of(text_columns, label_column, required=True)
    tables = {split: Table(path, columns, Reading(**reading)) for split, path in splits.items()}
    train = tables["train"]
    counts = {"train": _count_labels(train, regression, None)}
    # Only the user knows whether "us" and "US" are two classes.
    for names in LabelNames(counts["train"]).look_alikes()[:20]:
        listed = " and ".join(f"{name!r} ({counts['train'][name]:,})" for name in names)
        logger.warning(f"{train.path} has the classes {listed}; if they are one, write them alike")
    for split, table in tables.items():
        if split != "train":
            counts[split] = _count_labels(table, regression, counts["train"])
            if len(table.text_names) != len(train.text_names):
                raise InputError(
                    f"{train.path} has the texts {', '.join(train.text_names)} but {table.path} "
                    f"has {', '.join(table.text_names)}; give both the same columns"
                )
    manifest: dict[str, Any] = {
        "tokeniser": NEWEST_RULE if pretrained is None else "hugging-face",
        "text_columns": list(train.text_names),
        "label_column": train.label_name,
        "labels": None if regression else [name for name, _ in counts["train"].most_common()],
        "rows": {split: labels.total() for split, labels in counts.items()},
    }
    # Never in place of an earlier folder: checkpoints need the numbering that they were trained on.
    with atomic_folder(output) as folder:
        _write_inputs(folder, tables, base, manifest["rows"]["train"])
        _write_labels(folder / "label", tables, None if regression else counts["train"])
        write_manifest(folder, "data", **manifest)
    return manifest, classification_command(output.resolve(), manifest, base)

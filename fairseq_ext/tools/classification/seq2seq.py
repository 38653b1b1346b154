"""Tables of texts and targets become a data folder for fairseq's `translation` task."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary

from ...files import InputError
from ...files.manifest import HUGGING_FACE_FILE, write_manifest
from ..commands import check_data_folder
from ..files.atomic import atomic_folder
from ..files.columns import Columns
from ..files.table import Reading, Table
from .binarise import binarise, token_ids
from .commands import Base, generation_command, seq2seq_command
from .tokenisers import hugging_face_tokeniser


def _count_rows(table: Table, needs_targets: bool) -> int:
    rows = 0
    for rows, row in enumerate(table, 1):  # noqa: B007
        if len(row.texts) > 1:
            raise InputError(
                f"{table.path} has the texts {' and '.join(table.text_names)}, and a sequence-to-"
                "sequence model takes one; name it with --text-column alone"
            )
        if needs_targets and row.label is None:
            raise InputError(
                f"{table.path}, line {row.line}: the target is empty; fill it in, or remove the row"
            )
    if not rows:
        raise InputError(f"{table.path} has no rows")
    table.require_texts()
    return rows


def prepare_seq2seq(
    splits: Mapping[str, Path],
    output: Path,
    target_column: str,
    *,
    pretrained: Path | None,
    text_columns: Sequence[str] = (),
    **reading: Any,
) -> tuple[dict[str, Any], str]:
    """`splits` starts with "train". Returns the manifest, and the commands to run next."""
    check_data_folder(output)
    base = None if pretrained is None else Base(pretrained)
    if base is None or not base.is_bart:
        raise InputError(
            "--target-column needs a BART as --pretrained; make one with, for example, "
            "`fairseq-ext import-hf facebook/bart-large-cnn`"
        )
    columns = replace(Columns.of(text_columns, target_column), label_kind="target")
    tables = {
        split: Table(
            path,
            replace(columns, label_required=split != "test"),
            Reading(**reading),
            every_row=split == "test",
        )
        for split, path in splits.items()
    }
    rows = {split: _count_rows(table, split != "test") for split, table in tables.items()}
    size = len(Dictionary.load(str(base.folder / "dict.txt")))
    tokenise, longest = hugging_face_tokeniser(base.folder, size), 0

    def opened(texts: Iterable[str], what: str) -> Iterator[list[int]]:
        nonlocal longest
        # The task adds no <s>, which the pretrained model and Hugging Face's tokeniser both have.
        for ids in token_ids(texts, tokenise, base.max_positions - 2, what):
            longest = max(longest, len(ids) * what.startswith("targets"))
            yield [0, *ids]

    with atomic_folder(output) as folder:
        for name in (HUGGING_FACE_FILE, "encoder.json", "vocab.bpe"):
            shutil.copyfile(base.folder / name, folder / name)
        for side in ("source", "target"):
            (folder / f"dict.{side}.txt").write_text("".join(f"{i} 1\n" for i in range(4, size)))
        for split, table in tables.items():
            stem = f"{folder}/{split}.source-target"
            sources = (row.texts[0] for row in table)
            # fairseq-generate writes a line for each output.
            targets = (" ".join((row.label or "").splitlines()) for row in table)
            binarise(f"{stem}.source", opened(sources, f"texts of {table.path}"), size)
            binarise(f"{stem}.target", opened(targets, f"targets of {table.path}"), size)
        manifest = {
            "text_columns": list(tables["train"].text_names),
            "target_column": tables["train"].label_name,
            "rows": rows,
            # Under Hugging Face's names, because `export-hf` passes them on.
            "generation": {
                "num_beams": 4,
                "no_repeat_ngram_size": 3,
                "max_length": min(2 * longest + 4, base.max_positions),
            },
        }
        write_manifest(folder, "seq2seq", **manifest)
    output = output.resolve()
    commands = seq2seq_command(output, manifest, base), generation_command(output, manifest)
    return manifest, "\n\n".join(commands)

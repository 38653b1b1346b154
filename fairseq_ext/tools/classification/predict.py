"""Predictions for a file of raw text, in input order, on one process or under torchrun."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from ...files import InputError
from ..files.columns import Columns
from ..files.predictions import Cell, check_format, table_writer
from ..files.table import Reading, Row, Table
from ..ranks import own_device, process_group
from .classifier import Classifier
from .scoreboard import Scoreboard

# What a rank holds at a time: enough rows to sort into batches with little padding.
_CHUNK_ROWS = 2048
_CHUNK_CHARACTERS = 2_000_000
_CHUNK_LOGITS = 2**23


@dataclass(frozen=True)
class PredictionSummary:
    """What `predict` did.

    Attributes:
        rows: how many rows were read and written.
        truncated: how many of them were longer than the model's limit.
        empty: how many had no text.
        labels: the order of the `logits` and `prob` numbers; None for regression.
        metrics: the task's metrics, if the input has labels.
    """

    rows: int
    truncated: int
    empty: int
    labels: list[str] | None
    metrics: dict[str, float]


def _chunks(table: Table, outputs: int, ranks: int) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    characters, most = 0, max(ranks, min(_CHUNK_ROWS * ranks, _CHUNK_LOGITS // outputs))
    for row in table:
        chunk.append(row)
        characters += sum(map(len, row.texts))
        if len(chunk) >= most or characters >= _CHUNK_CHARACTERS * ranks:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _score(
    classifier: Classifier, rows: Sequence[Row], max_tokens: int, rank: int, ranks: int
) -> tuple[Tensor, int]:
    """The logits of all `rows`, of which this rank scores a share, and how many were truncated."""
    sequences = classifier.encode([row.texts for row in rows[rank::ranks]])
    too_long = sum(len(sequence) > classifier.max_positions for sequence in sequences)
    shares: list[Any] = [(classifier.score(sequences, max_tokens), too_long)] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, shares[0])
    logits = torch.empty(len(rows), classifier.outputs)
    for other, (share, _) in enumerate(shares):
        logits[other::ranks] = share
    return logits, sum(count for _, count in shares)


@contextmanager
def _writer(
    path: Path, names: list[str], labels: list[str] | None
) -> Iterator[Callable[[Tensor], None]]:
    with table_writer(path, names) as write_row:

        def write(logits: Tensor) -> None:
            numbers = {"label": logits, "logits": logits, "prob": logits.softmax(-1)}
            for index, best in enumerate(logits.argmax(-1).tolist()):
                cells: dict[str, Cell] = {
                    name: labels[best]
                    if labels and name == "label"
                    else numbers[name][index].tolist()
                    for name in names
                }
                write_row(cells)

        yield write


def _checked_rows(table: Table, classifier: Classifier) -> tuple[int, int]:
    """How many rows there are and how many are empty. A bad row stops the run before any work."""
    rows = empty = 0
    for row in table:
        if len(row.texts) != classifier.texts_per_row:
            raise InputError(
                f"the model takes {classifier.texts_per_row} texts per row but {table.path} gives "
                f"{len(row.texts)}; use a table, and name its columns with --text-column "
                "and --pair-column"
            )
        rows, empty = rows + 1, empty + (not any(row.texts))
    return rows, empty


def predict(
    checkpoint: str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    pretrained: str | os.PathLike[str] | None = None,
    output_logits: bool = False,
    output_prob: bool = False,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    encoding: str | None = None,
    input_format: str | None = None,
    no_header: bool = False,
    no_labels: bool = False,
    quoting: str | None = None,
    delimiter: str | None = None,
    quote_char: str | None = None,
    max_tokens: int = 4096,
    cpu: bool = False,
    progress: bool = True,
) -> PredictionSummary:
    """Do what `fairseq-ext predict` does; the arguments are its flags. Bad input is a ValueError.

    Under `torch.distributed` every rank must call it. They share the work, rank 0 writes the file,
    and all get the same summary.
    """
    checkpoint, input, output = Path(checkpoint), Path(input), Path(output)
    for source in (input, checkpoint):
        if output.exists() and source.exists() and output.samefile(source):
            raise InputError(f"--output would overwrite {source}; choose another file")
    check_format(output)
    if max_tokens < 1:
        raise InputError(f"--max-tokens must be at least 1, got {max_tokens}")
    data, pretrained = (None if path is None else Path(path) for path in (data, pretrained))
    classifier = Classifier(checkpoint, data, pretrained, own_device(cpu))
    if output_prob and classifier.labels is None:
        raise InputError(
            f"{checkpoint} is a regression model, with no probabilities; drop --output-prob"
        )
    recorded = classifier.manifest
    columns = Columns.like(
        recorded.get("text_columns", ()), recorded.get("label_column"), classifier.texts_per_row
    )
    if text_columns:
        texts = (text_columns,) if isinstance(text_columns, str) else tuple(text_columns)
        columns = replace(columns, texts=(texts,))
    if label_column and no_labels:
        raise InputError("--no-labels and --label-column contradict each other; give one")
    if no_labels or (no_header and not label_column):
        columns = replace(columns, labels=())
    if label_column:
        columns = replace(columns, labels=(label_column,), label_required=True)
    reading = Reading(encoding, input_format, no_header, quoting, delimiter, quote_char)
    table = Table(input, columns, reading, every_row=True)
    total, empty = _checked_rows(table, classifier)
    names = ["label", *["logits"] * output_logits, *["prob"] * output_prob]
    scoreboard, truncated = Scoreboard(classifier, table, strict=bool(label_column)), 0

    with process_group() as (rank, ranks):
        with ExitStack() as stack:
            write = None if rank else stack.enter_context(_writer(output, names, classifier.labels))
            bar = stack.enter_context(
                tqdm(total=total, unit="row", disable=rank > 0 or not progress)
            )
            for rows in _chunks(table, classifier.outputs, ranks):
                logits, too_long = _score(classifier, rows, max_tokens, rank, ranks)
                if not logits.isfinite().all():
                    raise InputError(
                        f"{checkpoint} gives NaN or infinite scores; use an earlier one"
                    )
                truncated += too_long
                scoreboard.add(rows, logits)
                if write is not None:
                    write(logits)
                bar.update(len(rows))
        if ranks > 1:
            dist.barrier()  # so that the file is there when any rank returns
    return PredictionSummary(total, truncated, empty, classifier.labels, scoreboard.metrics())

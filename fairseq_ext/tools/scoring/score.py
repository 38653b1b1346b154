"""The command: a row for every line, in order, written as the ranks score them."""

from __future__ import annotations

import logging
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from ...adapters.corpora import file_name
from ...compat.older import settings_of
from ...files import InputError
from ..files.atomic import atomic_file
from ..files.predictions import check_format, table_writer
from ..ranks import own_device, process_group
from .corpus import Part, load_parts, load_trained
from .scorers import CtcScorer, Row, Scorer
from .weights import weights_of

logger = logging.getLogger(__name__)

# Enough to sort into batches with little padding. It is the same for any number of ranks, and so
# are the batches.
_CHUNK_LINES = 16384
_FEWEST_TOKENS, _LONGEST_CLIP = 4096, 60
_COUNTS = ("tokens", "words", "word_errors", "characters", "character_errors")


@dataclass
class Summary:
    """`totals` are of the lines that have a finite score. `notes` counts the others."""

    lines: int = 0
    dropped: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    def add(self, row: Row) -> None:
        self.lines += 1
        if math.isfinite(row["nll_loss"]):
            self.totals.update({name: row[name] for name in _COUNTS if name in row})
            self.totals["bits"] += row["nll_loss"] * max(1, row["tokens"])
        else:
            self.notes[row["note"].partition(":")[0]] += 1


def _rows(scorer: Scorer, part: Part, rank: int, ranks: int, bar: tqdm) -> Iterator[Row]:
    """Every rank scores a share of each chunk, and gets all its rows."""
    for start in range(0, len(part.dataset), _CHUNK_LINES):
        lines = range(start, min(start + _CHUNK_LINES, len(part.dataset)))
        batches, rows = list(scorer.batches(part, lines)), dict[int, Row]()
        for first in range(0, len(batches), ranks):
            turn = batches[first : first + ranks]
            if rank < len(turn):
                rows.update(scorer(part, turn[rank]))
            bar.update(sum(map(len, turn)))
        shares: list[Any] = [{}] * ranks
        if ranks > 1:
            dist.all_gather_object(shares, rows)
        for share in shares:
            rows.update(share)
        for line in lines:
            yield {
                "corpus": part.name,
                "line": line + 1,
                "path": file_name(part.dataset, line),
                **rows[line],
            }


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _check(checkpoint: Path, output: Path, weights: Path | None, **numbers: Any) -> None:
    paths = [path.resolve() for path in (checkpoint, output, weights) if path]
    if len(set(paths)) < len(paths):
        raise InputError("the checkpoint, --output and --weights must be different files")
    if (ratio := numbers.pop("drop_ratio")) is not None and not (weights and 0 <= ratio < 1):
        raise InputError(f"--drop-ratio must be in [0, 1), and needs --weights FILE; got {ratio}")
    for name, value in numbers.items():
        if value is not None and not value > 0:
            raise InputError(f"--{name.replace('_', '-')} must be greater than 0, got {value}")


def _refuse_to_overwrite(data: Path, *outputs: Path | None) -> None:
    """A speech corpus is made of .tsv files, so `--output data/train.tsv` is an easy slip."""
    for path in outputs:
        if path and path.is_file() and path.resolve().parent == data.resolve():
            with path.open("rb") as file:
                first = file.readline(200)
            if not re.match(rb'(\xef\xbb\xbf)?[\[{"\s]*(corpus|line)[\t,"]|[01]\n', first):
                raise InputError(f"that would overwrite {path} of the data; choose another file")


def score(
    checkpoint: Path,
    output: Path,
    *,
    data: Path | None,
    split: str,
    weights: Path | None,
    drop_ratio: float | None,
    max_tokens: int | None,
    max_seconds: float | None,
    fp16: bool,
    cpu: bool,
) -> Summary:
    numbers = {"drop_ratio": drop_ratio, "max_tokens": max_tokens, "max_seconds": max_seconds}
    _check(checkpoint, output, weights, **numbers)
    check_format(output)
    trained = load_trained(checkpoint, data)
    parts, model = load_parts(trained, split), trained.model.to(own_device(cpu))
    _refuse_to_overwrite(trained.data, output, weights)
    if fp16:
        model.half()
    if str(trained.replaced.get("sample_break_mode", "eos")) != "eos":
        logger.warning("the model was trained on blocks of lines; here each line is scored alone")
    is_ctc = hasattr(trained.task, "blank_symbol") and not hasattr(model, "decoder")
    if max_tokens and is_ctc:
        raise InputError(
            "--max-tokens would do nothing, since clips are read one by one; leave it out"
        )
    if max_seconds and not getattr(settings_of(trained.task), "sample_rate", None):
        raise InputError(
            "--max-seconds would do nothing, since the model reads no waveforms; leave it out"
        )
    max_tokens = max_tokens or max(_FEWEST_TOKENS, trained.cfg.dataset.max_tokens or 0)
    scorer = (CtcScorer if is_ctc else Scorer)(trained, max_tokens, max_seconds or _LONGEST_CLIP)
    is_audio = len(parts[0].dataset) and file_name(parts[0].dataset, 0)
    columns = [*(["corpus"] if parts[0].name else []), "line", *(["path"] if is_audio else [])]
    columns += [*scorer.columns, "note"]
    summary, total = Summary(), sum(len(part.dataset) for part in parts)

    with process_group() as (rank, ranks), ExitStack() as stack:
        write = weights_file = None
        if not rank:
            write = stack.enter_context(table_writer(output, columns))
        if not rank and weights:
            draft = stack.enter_context(atomic_file(weights))
            weights_file = stack.enter_context(draft.open("w", encoding="utf-8", newline="\n"))
        bar = stack.enter_context(tqdm(total=total, unit="line", disable=rank > 0, mininterval=1))
        for part in parts:
            scores = array("f")
            for row in _rows(scorer, part, rank, ranks, bar):
                summary.add(row)
                if write:
                    write({x: _cell(row.get(x, "")) for x in columns})
                if weights_file:
                    scores.append(row["nll_loss"])
            if weights_file:
                ratio = 0.1 if drop_ratio is None else drop_ratio
                own = weights_of(trained, part, np.asarray(scores), ratio)
                weights_file.writelines(f"{weight}\n" for weight in own)
                summary.dropped += int((own == 0).sum())
    return summary

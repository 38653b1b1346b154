"""Texts to fairseq's binary data sets, a batch at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
from fairseq.data import indexed_dataset

from .tokenisers import Tokeniser

logger = logging.getLogger(__name__)

_EOS = 2


def token_ids(
    texts: Iterable[str], tokenise: Tokeniser, limit: int | None = None, what: str = ""
) -> Iterator[list[int]]:
    """Each is cut to `limit` tokens, with one warning about `what` if any was longer."""
    remaining, cut = iter(texts), 0
    while batch := list(islice(remaining, 1024)):
        for ids in tokenise(batch):
            cut += limit is not None and len(ids) > limit
            yield ids[:limit]
    if cut:
        logger.warning(f"{cut:,} {what} were cut to the model's limit of {limit} tokens")


def binarise(prefix: Path | str, sequences: Iterable[list[int]], vocab_size: int) -> None:
    """Each sequence gets its </s> here."""
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", vocab_size=vocab_size)
    for ids in sequences:
        builder.add_item(torch.tensor([*ids, _EOS]))
    builder.finalize(f"{prefix}.idx")

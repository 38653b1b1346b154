"""The cells of each line's row: for a model with a decoder, and for a CTC recogniser."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from fairseq import utils
from torch import Tensor

from ...adapters.corpora import file_name
from ...adapters.generation import References, Speller
from ...adapters.heads import Plan, Runner, ctc_heads, token_heads
from ...adapters.model import Trained, framing
from ...compat.older import settings_of
from ...files import InputError
from ...functional import linear_cross_entropy, linear_ctc_loss
from ...metrics import edit_counts, require_editdistance
from .corpus import Part

Row = dict[str, Any]


def _scored(tokens: int, nats: float) -> Row:
    return {"tokens": tokens, "nll_loss": nats / max(1, tokens) / math.log(2)}


def _unscored(tokens: int | str, note: str) -> Row:
    return {"tokens": tokens, "nll_loss": math.nan, "note": note}


class Scorer:
    """Of the tokens of each target, given the tokens before them."""

    columns: Sequence[str] = ("tokens", "nll_loss")

    def __init__(self, trained: Trained, max_tokens: int, max_seconds: float) -> None:
        self._trained, self._max_tokens = trained, max_tokens
        self._like = next(trained.model.parameters())
        self._pad = trained.task.target_dictionary.pad()
        self._prefix = getattr(trained.cfg.criterion, "ignore_prefix_size", 0)
        self._runner = Runner(trained.task)
        rate = getattr(settings_of(trained.task), "sample_rate", None)
        self._longest = rate * max_seconds if rate else math.inf

    def batches(self, part: Part, lines: range) -> Iterator[list[int]]:
        """The longest lines first, so that a lack of memory shows at once."""
        sizes = np.array([part.dataset.num_tokens(line) for line in lines])
        order, start = np.argsort(-sizes, kind="stable"), 0
        while start < len(order):
            count = max(1, self._max_tokens // max(1, sizes[order[start]]))
            yield (lines.start + order[start : start + count]).tolist()
            start += count

    def __call__(self, part: Part, lines: list[int]) -> dict[int, Row]:
        dataset, rows, items = part.dataset, {}, []
        fitting = set(self._fitting(part, lines))
        for line in lines:
            try:
                item = dataset[line]
            except (OSError, RuntimeError, ValueError) as error:
                if file_name(dataset, line) is None:
                    raise
                rows[line] = _unscored("", f"unreadable: {error}")
                continue
            if line in fitting and dataset.num_tokens(line) <= self._longest:
                items.append(item)
            else:
                rows[line] = _unscored(
                    dataset.collater([item])["ntokens"] - self._prefix, "too_long"
                )
        if items:
            sample = dataset.collater(items)
            with torch.no_grad():
                scores = self._score(part.model, utils.apply_to_sample(self._move, sample), sample)
            if any(math.isnan(row["nll_loss"]) for row in scores):
                raise InputError(
                    f"{self._trained.path} gives NaN for a line; use a checkpoint that has not "
                    "diverged, or leave out --fp16"
                )
            rows.update(zip(sample["id"].tolist(), scores, strict=True))
        return rows

    def _fitting(self, part: Part, lines: list[int]) -> list[int]:
        return part.dataset.filter_indices_by_size(np.array(lines), part.max_positions)[0].tolist()

    def _move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._like) if tensor.is_floating_point() else tensor.to(self._like.device)

    def _score(self, model: Any, sample: Any, on_host: Any) -> list[Row]:
        (head,) = token_heads(self._runner, Plan(model, sample), prefix=self._prefix)
        target, sentences = head.host_target, len(on_host["id"])
        losses = linear_cross_entropy(
            head.features,
            head.weight,
            target,
            bias=head.bias,
            ignore_index=self._pad,
            reduction="none",
        ).loss
        tokens = (target != self._pad).reshape(sentences, -1).sum(1)
        return list(map(_scored, tokens.tolist(), losses.reshape(sentences, -1).sum(1).tolist()))


class CtcScorer(Scorer):
    columns = (*Scorer.columns, "words", "word_errors", "characters", "character_errors", "text")

    def __init__(self, trained: Trained, max_tokens: int, max_seconds: float) -> None:
        require_editdistance("scoring a recogniser", InputError)
        # One clip at a time, since padding would change what a group norm does.
        super().__init__(trained, 0, max_seconds)
        task, joining = trained.task, getattr(trained.cfg.criterion, "post_process", None)
        self._dictionary = task.target_dictionary
        # `letter` is the criterion's default, whatever the units are.
        if joining in (None, "letter"):
            joining = "letter" if "|" in self._dictionary else "auto"
        self._spell, self._references = Speller(self._dictionary, joining), References(task)
        self._blank = self._dictionary.index(task.blank_symbol)

    def _fitting(self, part: Part, lines: list[int]) -> list[int]:
        return lines

    def _score(self, model: Any, sample: Any, on_host: Any) -> list[Row]:
        target = on_host["target"][0]
        labels = target[(target != self._pad) & (target != self._dictionary.eos())]
        nats, units = math.inf, []
        if sample["net_input"]["source"].shape[1] >= framing(model)[0]:
            (head,) = ctc_heads(self._runner, Plan(model, sample))
            sizes = torch.tensor([len(labels)])
            ctc = linear_ctc_loss(
                head.features,
                head.weight,
                labels[None],
                head.lengths,
                sizes,
                bias=head.bias,
                blank=self._blank,
                reduction="sum",
            )
            nats = math.inf if ctc.too_short.any() else float(ctc.loss)
            (units,) = head.greedy(self._blank)
        text, wanted = self._spell(units), self._transcript(int(on_host["id"]), labels.tolist())
        row = _scored(len(labels), nats)
        row.update(text=text, note="too_short" if math.isinf(nats) else "")
        row["word_errors"], row["words"] = edit_counts([text.split()], [wanted.split()])
        row["character_errors"], row["characters"] = edit_counts([text], [wanted])
        return [row]

    def _transcript(self, index: int, labels: list[int]) -> str:
        """With the units that the dictionary lacks."""
        line = self._references.find(index, labels, self._dictionary, training=False)
        return self._spell(labels, self._references.unknown_words(line, labels, self._dictionary))

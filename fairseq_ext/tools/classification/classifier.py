"""A trained `sentence_prediction` checkpoint, ready to score raw text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from fairseq.data import encoders
from torch import Tensor

from ...adapters.model import Trained, class_names
from ...compat.older import settings_of
from ...files import InputError
from ...files.manifest import read_manifest
from .tokenisers import WORD_RULES, Tokeniser, dictionary_tokeniser, hugging_face_tokeniser, words


def _length_batches(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    order, start = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while start < len(order):
        size = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


class Classifier:
    def __init__(
        self, checkpoint: Path, data: Path | None, pretrained: Path | None, device: torch.device
    ) -> None:
        trained = Trained(checkpoint, data)
        if trained.classification_head is None:
            raise InputError(
                f"{checkpoint} has no classification head; fine-tune it with "
                "--task sentence_prediction first (`fairseq-ext prepare` prints the command)"
            )
        cfg, task, data = trained.cfg, trained.task, trained.data
        self._dictionary, self._device = task.source_dictionary, device
        self._cfg = settings_of(task)
        self.manifest = read_manifest(data, "data")
        self.texts_per_row = 2 if (data / "input1").is_dir() else 1
        self.labels = None if self._cfg.regression_target else class_names(task)
        self.outputs: int = self._cfg.num_classes
        self.max_positions: int = self._cfg.max_positions
        chosen = getattr(cfg.criterion, "positive_label", None)
        self.positive = None if self.labels is None else self.labels.positive(chosen)
        self._tokenise = self._tokeniser(trained, pretrained)
        self.model = trained.model.to(device)

    def _tokeniser(self, trained: Trained, pretrained: Path | None) -> Tokeniser:
        cfg, data, recorded = trained.cfg, trained.data, self.manifest.get("tokeniser")
        if recorded in WORD_RULES:
            return dictionary_tokeniser(self._dictionary, partial(words, rule=recorded))
        if recorded or pretrained:
            folder = data if recorded or pretrained is None else pretrained
            return hugging_face_tokeniser(folder, len(self._dictionary), trained)
        steps = [
            s for s in (encoders.build_tokenizer(cfg.tokenizer), encoders.build_bpe(cfg.bpe)) if s
        ]
        common = self._dictionary.symbols[self._dictionary.nspecial :][:1000]
        if not steps and len(common) == 1000 and all(symbol.isdecimal() for symbol in common):
            raise InputError(
                f"the words in {data} are BPE ids, and the checkpoint does not name its BPE; run "
                "`fairseq-ext import-hf` on the base model, and give that folder as --pretrained"
            )

        def split(text: str) -> list[str]:
            for step in steps:
                text = step.encode(text)
            return text.split()

        return dictionary_tokeniser(self._dictionary, split)

    def encode(self, rows: Sequence[Sequence[str]]) -> list[list[int]]:
        """Each row's tokens as the task joins them, before truncation."""
        sequences: list[list[int]] = [[] for _ in rows]
        openers = (self._cfg.init_token, self._cfg.separator_token)
        for opener, texts in zip(openers, zip(*rows, strict=True), strict=False):
            for sequence, ids in zip(sequences, self._tokenise(texts), strict=True):
                sequence += [*(() if opener is None else (opener,)), *ids, self._dictionary.eos()]
        return sequences

    @torch.inference_mode()
    def score(self, sequences: Sequence[list[int]], max_tokens: int) -> Tensor:
        """The logits, `[rows, outputs]`, in the order given."""
        kept = [self._truncated(sequence) for sequence in sequences]
        logits = torch.empty(len(kept), self.outputs)
        for batch in _length_batches([len(sequence) for sequence in kept], max_tokens):
            rows = [kept[index] for index in batch]
            net_input = {
                "src_tokens": self._padded(rows),
                "src_lengths": torch.tensor([len(row) for row in rows], device=self._device),
            }
            if self._cfg.add_prev_output_tokens:
                net_input["prev_output_tokens"] = self._padded(
                    [row[-1:] + row[:-1] for row in rows]
                )
            head = self._cfg.classification_head_name
            output = self.model(**net_input, features_only=True, classification_head_name=head)
            logits[batch] = output[0].float().cpu()
        return logits

    def _truncated(self, sequence: list[int]) -> list[int]:
        """As --shorten-method truncate does, except that BART needs every end-of-sentence token."""
        kept, eos = sequence[: self.max_positions], self._dictionary.eos()
        if self._cfg.add_prev_output_tokens:
            spare = [index for index, token in enumerate(kept) if token != eos]
            for index in spare[len(spare) - (sequence.count(eos) - kept.count(eos)) :]:
                kept[index] = eos
        return kept

    def _padded(self, rows: Sequence[list[int]]) -> Tensor:
        width, pad = len(rows[0]), self._dictionary.pad()
        return torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self._device)

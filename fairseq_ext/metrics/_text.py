"""sacrebleu's BLEU and chrF, from counts that add up."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from ._statistic import Named, Totals, Values, log_scores


@dataclass(frozen=True)
class _TextScore(Named):
    _: KW_ONLY
    groups: Sequence[str] = ()
    digits: int = 2

    @abstractmethod
    def _make(self, for_sentences: bool) -> Any: ...

    @cached_property
    def _metrics(self) -> tuple[Any, Any]:
        return self._make(False), self._make(True)

    def _entry(self) -> str:
        return f"{self.name}:counts"

    def _log_keys(self) -> tuple[str, ...]:
        return self.name, f"_{self._entry()}", *(f"{self.name}_{x}" for x in self.groups)

    def _check_usable(self) -> None:
        if (found := version("sacrebleu")).startswith("1."):
            raise ValueError(f"{self.name} needs sacrebleu 2, and {found} is installed; upgrade it")
        self._counts(["a"], ["a"])

    def _counts(self, hypotheses: Sequence[str], references: Sequence[str]) -> list[list[int]]:
        if len(hypotheses) != len(references):
            raise ValueError(
                f"{type(self).__name__}({self.name!r}) got {len(hypotheses)} hypotheses for "
                f"{len(references)} references"
            )
        metric = self._metrics[0]
        # sacrebleu gives chrF's counts by no public method.
        ngrams = cache(lambda reference: metric._cache_references([[reference]])[0])
        return [
            metric._compute_segment_statistics(metric._preprocess_segment(text), ngrams(reference))
            for text, reference in zip(hypotheses, references, strict=True)
        ]

    def sentence_scores(self, hypotheses: Sequence[str], references: Sequence[str]) -> list[float]:
        """From 0 to 100, as sacrebleu's `sentence_bleu` and `sentence_chrf` give them."""
        score = self._metrics[1]._compute_score_from_stats
        return [score(counts).score for counts in self._counts(hypotheses, references)]

    def encode(self, values: Values) -> Values:
        hypotheses, references, *places = values.get(self.name, ((), ()))
        if not (counts := self._counts(hypotheses, references)):
            return {}
        each = torch.tensor(counts, device="cpu")
        sums = each.new_zeros(1 + len(self.groups), each.shape[1])
        if places and self.groups:
            sums.index_add_(0, torch.as_tensor(places[0], device="cpu") + 1, each)
        sums[0] = each.sum(0)
        return {self._entry(): sums}

    def _score(self, counts: Tensor) -> float:
        return self._metrics[0]._compute_score_from_stats(counts.long().tolist()).score

    def log(self, totals: Totals) -> None:
        if self._entry() in totals:
            names = [self.name, *(f"{self.name}_{group}" for group in self.groups)]
            for name, counts in zip(names, totals[self._entry()], strict=True):
                if name == self.name or counts.any():
                    log_scores(f"{name}:counts", counts, {name: self._score}, self.digits)


@dataclass(frozen=True)
class Bleu(_TextScore):
    """Logs sacrebleu's corpus BLEU, and `<name>_<group>` for each of `groups` that has a sentence.

    The value `name` is `(hypotheses, references)`, a text for each sentence. With `groups`, a third
    part gives each sentence's place among them, or -1.

    >>> round(Bleu("bleu").sentence_scores(["a b c d"], ["a b c d e"])[0], 1)
    77.9
    """

    _: KW_ONLY
    tokenize: str = "13a"

    def _make(self, for_sentences: bool) -> Any:
        from sacrebleu.metrics import BLEU

        if self.tokenize not in BLEU.TOKENIZERS:
            raise ValueError(
                f"BLEU has no tokeniser {self.tokenize!r}; choose from {', '.join(BLEU.TOKENIZERS)}"
            )
        return BLEU(tokenize=self.tokenize, effective_order=for_sentences)


@dataclass(frozen=True)
class Chrf(_TextScore):
    """As `Bleu`, for sacrebleu's chrF."""

    def _make(self, for_sentences: bool) -> Any:
        from sacrebleu.metrics import CHRF

        return CHRF()

"""sacrebleu's BLEU and chrF, from counts that add up."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from ._statistic import Named, Totals, Values, log_scores

# sacrebleu knows these languages by their two letters alone.
_TOKENISERS = {
    **dict.fromkeys(("zh", "zho", "chi", "cmn", "yue", "cn"), "zh"),
    **dict.fromkeys(("ja", "jpn", "jp"), "ja-mecab"),
    **dict.fromkeys(("ko", "kor"), "ko-mecab"),
}
_HAN = re.compile(r"[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_KANA = re.compile(r"[\u3041-\u3096\u30a1-\u30fa]")
_WORD = re.compile(r"[^\W\d]+")


def _usual_tokeniser(language: str) -> str:
    """Of a code such as `zh`, `zh_CN` or `zho_Hans`, or a file's suffix such as `bpe.zh`."""
    codes = (re.split("[_-]", part)[0] for part in language.lower().split("."))
    return next((_TOKENISERS[code] for code in codes if code in _TOKENISERS), "13a")


def language_of(code: str, texts: Iterable[str]) -> str:
    """`code`, unless it names no tokeniser and `texts` are mostly Chinese or Japanese."""
    if _usual_tokeniser(code) != "13a":
        return code
    text = " ".join(texts)
    han, kana = len(_HAN.findall(text)), len(_KANA.findall(text))
    # A character of theirs says about as much as a word of another script.
    if han + kana <= len(_WORD.findall(_KANA.sub(" ", _HAN.sub(" ", text)))):
        return code
    return "ja" if 10 * kana > han else "zh"


@dataclass(frozen=True)
class _TextScore(Named):
    _: KW_ONLY
    groups: Sequence[str] = ()
    digits: int = 2

    @abstractmethod
    def _metric(self, language: str = "", for_sentences: bool = False) -> Any: ...

    def _maximizes(self, key: str) -> bool:
        return key == self.name or key in (f"{self.name}_{group}" for group in self.groups)

    def _entry(self) -> str:
        return f"{self.name}:counts"

    def _log_keys(self) -> tuple[str, ...]:
        return self.name, f"_{self._entry()}", *(f"{self.name}_{x}" for x in self.groups)

    def _check_usable(self) -> None:
        if (found := version("sacrebleu")).startswith("1."):
            raise ValueError(f"{self.name} needs sacrebleu 2, and {found} is installed; upgrade it")
        self._counts(["a"], ["a"])

    def _check_languages(self, languages: Iterable[str]) -> None:
        for language in sorted(languages):
            self._metric(language)

    def _counts(
        self, hypotheses: Sequence[str], references: Sequence[str], languages: Sequence[str] = ()
    ) -> list[list[int]]:
        if len(hypotheses) != len(references):
            raise ValueError(
                f"{type(self).__name__}({self.name!r}) got {len(hypotheses)} hypotheses for "
                f"{len(references)} references"
            )
        metrics = map(self._metric, languages or [""] * len(references))
        # sacrebleu gives chrF's counts by no public method.
        ngrams = cache(lambda metric, reference: metric._cache_references([[reference]])[0])
        return [
            x._compute_segment_statistics(x._preprocess_segment(text), ngrams(x, reference))
            for x, text, reference in zip(metrics, hypotheses, references, strict=True)
        ]

    def sentence_scores(
        self, hypotheses: Sequence[str], references: Sequence[str], languages: Sequence[str] = ()
    ) -> list[float]:
        """From 0 to 100, as sacrebleu's `sentence_bleu` and `sentence_chrf` give them."""
        score = self._metric(for_sentences=True)._compute_score_from_stats
        return [score(counts).score for counts in self._counts(hypotheses, references, languages)]

    def encode(self, values: Values) -> Values:
        hypotheses, references, *more = values.get(self.name, ((), ()))
        places, languages = [*more, (), ()][:2]
        if not (counts := self._counts(hypotheses, references, languages)):
            return {}
        each = torch.tensor(counts, device="cpu")
        sums = each.new_zeros(1 + len(self.groups), each.shape[1])
        if len(places) and self.groups:
            sums.index_add_(0, torch.as_tensor(places, device="cpu") + 1, each)
        sums[0] = each.sum(0)
        return {self._entry(): sums}

    def _score(self, counts: Tensor) -> float:
        return self._metric()._compute_score_from_stats(counts.long().tolist()).score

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
    part gives each sentence's place among them, or -1. A fourth gives each one's language, from
    which `tokenize="auto"` takes sacrebleu's tokeniser.

    >>> round(Bleu("bleu").sentence_scores(["a b c d"], ["a b c d e"])[0], 1)
    77.9
    """

    _: KW_ONLY
    tokenize: str = "auto"

    def _metric(self, language: str = "", for_sentences: bool = False) -> Any:
        tokenize = _usual_tokeniser(language) if self.tokenize == "auto" else self.tokenize
        return _bleu(tokenize, for_sentences)


@dataclass(frozen=True)
class Chrf(_TextScore):
    """As `Bleu`, for sacrebleu's chrF."""

    def _metric(self, language: str = "", for_sentences: bool = False) -> Any:
        return _chrf()


@cache
def _bleu(tokenize: str, for_sentences: bool) -> Any:
    from sacrebleu.metrics import BLEU

    if tokenize not in BLEU.TOKENIZERS:
        raise ValueError(
            f"BLEU has no tokeniser {tokenize!r}; choose from auto, {', '.join(BLEU.TOKENIZERS)}"
        )
    try:
        return BLEU(tokenize=tokenize, effective_order=for_sentences)
    except RuntimeError as error:
        if not tokenize.endswith("-mecab"):
            raise
        raise ValueError(
            f"BLEU in this language needs sacrebleu's tokeniser {tokenize}; run pip install "
            f"'sacrebleu[{tokenize[:2]}]', or give --bleu-tokenize char"
        ) from error


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()

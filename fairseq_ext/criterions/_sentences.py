"""What a criterion knows of its task's whole sentences, and --report-generation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from fairseq.dataclass import FairseqDataclass

from ..adapters.batches import BatchLayout
from ..adapters.corpora import Corpora, is_multilingual, is_round_robin
from ..adapters.generation import (
    JOININGS,
    Excerpt,
    Reference,
    References,
    Speller,
    best_targets,
    dictionary_of,
    job_speller,
    models_in,
    references_of,
    refines,
    refuse_if_cannot_generate,
    tag_length,
    tagged_language,
)
from ..adapters.protocols import Model, Sample, Task
from ..compat.older import settings_of
from ..functional import check_choice
from ..metrics import Bleu, Chrf
from ..metrics._text import language_of
from ._flags import choice, defaults_of, flag, read_names, refuse_idle, within

METRICS = ("bleu", "chrf")
_SEARCH = ("beam", "lenpen", "max_len_a", "max_len_b")


def _check_metrics(name: str, setting: Any) -> None:
    for metric in read_names(setting):
        check_choice(name, metric, METRICS)


_search = partial(flag, needs="report_generation")


@dataclass
class GenerationConfig(FairseqDataclass):
    report_generation: Any = flag(None, "scores for validation, as in bleu,chrf", _check_metrics)
    generation_beam: int = _search(5, "the search's beam", within(1))
    generation_lenpen: float = _search(1.0, "its length penalty")
    generation_max_len_a: float = _search(0.0, "it stops at a × the source's length + b", within())
    generation_max_len_b: int = _search(200, "that b", within(1))
    generation_post_process: str = choice(JOININGS, "how subwords are joined")
    bleu_tokenize: str = flag("auto", "sacrebleu's tokeniser; by default the language's")


def reports_generation(cfg: Any) -> bool:
    # A user's config may have a `report_generation` of its own.
    return hasattr(cfg, "generation_beam") and bool(read_names(cfg.report_generation))


def text_flags_in_use(cfg: Any) -> list[str]:
    """Those that --report-generation reads, of the two that a term may read too."""
    metrics = read_names(cfg.report_generation)
    if "bleu" in metrics:
        return ["generation_post_process", "bleu_tokenize"]
    return ["generation_post_process"] if metrics else []


def refuse_unreported_metric(cfg: Any, trainer: Any) -> None:
    """fairseq would fail after the first epoch, and before it saves."""
    metric, task = trainer.cfg.checkpoint.best_checkpoint_metric, trainer.task
    if metric not in METRICS:
        return
    # A user's task may log it.
    if type(task).__module__.startswith("fairseq.") and hasattr(cfg, "generation_beam"):
        by_task = metric == "bleu" and getattr(settings_of(task), "eval_bleu", False)
        if not (by_task or trainer.cfg.dataset.disable_validation):
            raise ValueError(
                f"--best-checkpoint-metric {metric} will not be logged; give --report-generation "
                f"{metric}"
            )


class Sentences:
    def __init__(self, cfg: Any, task: Task) -> None:
        self._cfg, self._task = cfg, task
        self._spellers: dict[tuple[int, str], Speller] = {}
        self._languages: dict[str, str] = {}
        self.references = References(task)

    @property
    def prefix(self) -> int:
        """How many tokens of a target are given, and neither generated nor scored."""
        return max(getattr(self._cfg, "ignore_prefix_size", 0), tag_length(self._task))

    @cached_property
    def _excerpts(self) -> dict[str, Excerpt]:
        return self.references.excerpts()

    def _speller(self, dictionary: Any, code: str) -> Speller:
        """For the targets in one language, or for all of this dictionary's if it has no excerpt."""
        code = code if code in self._excerpts else ""
        if (key := (id(dictionary), code)) not in self._spellers:
            alike = [x for x in self._excerpts.values() if x.dictionary == dictionary]
            excerpts = [self._excerpts[code]] if code else alike
            seen = {token for excerpt in excerpts for line in excerpt.lines for token in line}
            joining = getattr(self._cfg, "generation_post_process", "auto")
            self._spellers[key] = job_speller(self._task, self._cfg, dictionary, joining, seen)
        return self._spellers[key]

    def _speller_for(self, model: Model, reference: Reference) -> Speller:
        codes = list(self._excerpts)
        code = codes[0] if len(codes) == 1 else self._code(model, reference)
        return self._speller(dictionary_of(model, self._task), code)

    def check_spelling(self, model: Model) -> None:
        """Raises now what the first batch would."""
        for code, excerpt in self._excerpts.items():
            self._speller(excerpt.dictionary, code)
        for part in () if self._excerpts else models_in(model):
            self._speller(dictionary_of(part, self._task), "")

    def _words(self, model: Model, reference: Reference, tokens: list[int]) -> list[int]:
        """Without the prefix, and without the reference's language tags."""
        first, dictionary = reference.tokens[0], dictionary_of(model, self._task)
        tags = {reference.start, reference.tokens[-1]} - {dictionary.unk()}
        if tag_length(self._task) or tagged_language(dictionary[first]):
            tags.add(first)
        return [token for token in tokens[self.prefix :] if token not in tags]

    def text(self, model: Model, reference: Reference, tokens: list[int]) -> str:
        """Of `tokens`, which the model wrote in place of `reference`."""
        return self._speller_for(model, reference)(self._words(model, reference, tokens))

    def real_text(self, model: Model, reference: Reference) -> str:
        """With the words that the dictionary lacks."""
        dictionary, references = dictionary_of(model, self._task), self.references
        tokens, line = reference.tokens, None
        if references.has_manifests or dictionary.unk() in tokens:
            line = references.find(reference.id, tokens, dictionary, model.training)
        if line and line.text is not None and self.prefix == tag_length(self._task):
            return line.text
        unknown = references.unknown_words(line, tokens, dictionary)
        given = tokens[: self.prefix].count(dictionary.unk())
        spell = self._speller_for(model, reference)
        return spell(self._words(model, reference, tokens), unknown[given:])

    def language(self, model: Model, reference: Reference) -> str:
        """Its code, as the job spells it or as the script shows. Empty if neither says."""
        return self._language(self._code(model, reference))

    def languages(self) -> set[str]:
        """Of all the targets, as far as they are known before a batch."""
        return set(map(self._language, {*self.references.languages(), *self._excerpts}))

    def _language(self, code: str) -> str:
        if code in self._excerpts and code not in self._languages:
            dictionary, lines = self._excerpts[code]
            spell = self._speller(dictionary, code)
            known = {x for line in lines for x in line} - {dictionary.unk()}
            words = {x for x in known if not tagged_language(dictionary[x])}
            texts = (spell(x for x in line if x in words) for line in lines)
            self._languages[code] = language_of(code, texts)
        return self._languages.get(code, code)

    def _code(self, model: Model, reference: Reference) -> str:
        dictionary, references = dictionary_of(model, self._task), self.references
        for token in (reference.start, reference.tokens[0], reference.tokens[-1]):
            if language := tagged_language(dictionary[token]):
                return language
        line = None
        if references.has_manifests or is_multilingual(self._task):
            line = references.find(reference.id, reference.tokens, dictionary, model.training)
        return line.language if line else references.language


class GenerationReport:
    """`corpora` say which rows only repeat a line, and with `by_corpus` get scores of their own."""

    def __init__(
        self,
        cfg: Any,
        task: Task,
        sentences: Sentences,
        corpora: Corpora | None = None,
        by_corpus: bool = False,
    ) -> None:
        # The round robin repeats lines, which only the corpora's marks tell apart.
        if corpora is None and is_round_robin(task):
            corpora = Corpora(task, train_subset="", by_corpus=True)
        self._cfg, self._task, self._sentences, self._corpora = cfg, task, sentences, corpora
        self._layout = BatchLayout()
        groups = corpora.names if corpora and by_corpus else ()
        made = {
            "bleu": Bleu("bleu", groups=groups, tokenize=cfg.bleu_tokenize, optional=True),
            "chrf": Chrf("chrf", groups=groups, optional=True),
        }
        self.statistics = [made[x] for x in METRICS if x in read_names(cfg.report_generation)]
        for statistic in self.statistics:
            statistic._check_usable()
        if made["bleu"] in self.statistics and getattr(settings_of(task), "eval_bleu", False):
            raise ValueError("--eval-bleu and --report-generation both log bleu; leave one out")

    def before_training(self, trainer: Any) -> None:
        refuse_if_cannot_generate(trainer.get_model(), "--report-generation", may_refine=True)
        if refines(trainer.get_model()):
            defaults, names = defaults_of(GenerationConfig), [f"generation_{x}" for x in _SEARCH]
            given = [name for name in names if getattr(self._cfg, name) != defaults[name]]
            reason = "for a non-autoregressive model, which has no beam search; leave it out"
            refuse_idle(((name, reason) for name in names), given)
        self._sentences.check_spelling(trainer.get_model())
        for statistic in self.statistics:
            statistic._check_languages(self._sentences.languages())
        metric = trainer.cfg.checkpoint.best_checkpoint_metric
        keys = [key for x in self.statistics for key in x._log_keys() if not key.startswith("_")]
        if metric not in keys and metric.startswith(tuple(f"{x.name}_" for x in self.statistics)):
            raise ValueError(
                f"--best-checkpoint-metric {metric} will not be logged; choose from "
                f"{', '.join(keys)}, or give --report-by-corpus"
            )

    def values(self, model: Model, sample: Sample) -> Mapping[str, Any]:
        refuse_if_cannot_generate(model, "--report-generation", may_refine=True)
        cfg, corpora, sentences = self._cfg, self._corpora, self._sentences
        every = references_of(sample, dictionary_of(model, self._task).pad())
        places = corpora.of(sample).tolist() if corpora else [0] * len(every)
        references = {row: reference for row, reference in enumerate(every) if places[row] >= 0}
        found = best_targets(
            self._task,
            model,
            sample,
            references,
            {name: getattr(cfg, f"generation_{name}") for name in _SEARCH},
            prefix=sentences.prefix,
            pair=corpora.names[max(places)] if corpora else None,
            layout=self._layout,
        )
        texts = (
            [sentences.text(model, reference, found[row]) for row, reference in references.items()],
            [sentences.real_text(model, reference) for reference in references.values()],
            [places[row] for row in references],
            [sentences.language(model, reference) for reference in references.values()],
        )
        return {statistic.name: texts for statistic in self.statistics}

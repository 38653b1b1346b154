"""What a criterion knows of its task's whole sentences, and --report-generation."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fairseq.dataclass import FairseqDataclass

from ..adapters.batches import BatchLayout
from ..adapters.corpora import Corpora
from ..adapters.generation import (
    JOININGS,
    Reference,
    Speller,
    best_targets,
    dictionary_of,
    job_decoders,
    models_in,
    references_of,
    refuse_if_cannot_generate,
    tag_length,
)
from ..adapters.protocols import Model, Sample, Task
from ..compat.older import settings_of
from ..functional import check_choice
from ..metrics import Bleu, Chrf
from ._flags import choice, flag, read_names, within

logger = logging.getLogger(__name__)

METRICS = ("bleu", "chrf")


def _check_metrics(name: str, setting: Any) -> None:
    for metric in read_names(setting):
        check_choice(name, metric, METRICS)


@dataclass
class GenerationConfig(FairseqDataclass):
    report_generation: Any = flag(None, "scores for validation, as in bleu,chrf", _check_metrics)
    generation_beam: int = flag(5, "the search's beam", within(1))
    generation_lenpen: float = flag(1.0, "its length penalty")
    generation_max_len_a: float = flag(0.0, "it stops at a × the source's length + b", within())
    generation_max_len_b: int = flag(200, "that b", within(1))
    generation_post_process: str = choice(JOININGS, "how subwords are joined")
    bleu_tokenize: str = flag("13a", "sacrebleu's tokeniser, such as zh or none")


class Sentences:
    def __init__(self, cfg: Any, task: Task) -> None:
        self._cfg, self._task = cfg, task
        self._spellers: dict[int, Speller] = {}

    @property
    def prefix(self) -> int:
        """How many tokens of a target are given, and neither generated nor scored."""
        return max(getattr(self._cfg, "ignore_prefix_size", 0), tag_length(self._task))

    def speller(self, model: Model) -> Speller:
        dictionary = dictionary_of(model, self._task)
        if id(dictionary) not in self._spellers:
            joining = getattr(self._cfg, "generation_post_process", "auto")
            decoders = job_decoders(self._task, self._cfg, dictionary)
            self._spellers[id(dictionary)] = Speller(dictionary, joining, *decoders)
        return self._spellers[id(dictionary)]

    def text(self, model: Model, reference: Reference, tokens: list[int] | None = None) -> str:
        """Of `tokens`, or else of the reference."""
        tags = {reference.start, reference.tokens[-1], *reference.tokens[: tag_length(self._task)]}
        own = reference.tokens if tokens is None else tokens
        words = (token for token in own[self.prefix :] if token not in tags)
        return self.speller(model)(words, reference=tokens is None)


class GenerationReport:
    """`corpora` say which rows only repeat a line, and with `by_corpus` get scores of their own."""

    def __init__(
        self, cfg: Any, task: Task, sentences: Sentences, corpora: Corpora | None, by_corpus: bool
    ) -> None:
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
        refuse_if_cannot_generate(trainer.get_model(), "--report-generation")
        for model in models_in(trainer.get_model()):
            self._sentences.speller(model)
        settings = trainer.cfg.checkpoint
        metric = settings.best_checkpoint_metric
        keys = [key for x in self.statistics for key in x._log_keys() if not key.startswith("_")]
        if metric in keys and not settings.maximize_best_checkpoint_metric:
            # fairseq would keep the worst checkpoint as the best.
            settings.maximize_best_checkpoint_metric = True
            logger.info(f"the best checkpoint is that with the highest {metric}")
        if metric not in keys and metric.startswith(tuple(f"{x.name}_" for x in self.statistics)):
            raise ValueError(
                f"--best-checkpoint-metric {metric} will not be logged; choose from "
                f"{', '.join(keys)}, or give --report-by-corpus"
            )

    def values(self, model: Model, sample: Sample) -> Mapping[str, Any]:
        refuse_if_cannot_generate(model, "--report-generation")
        cfg, corpora, sentences = self._cfg, self._corpora, self._sentences
        every = references_of(sample, dictionary_of(model, self._task).pad())
        places = corpora.of(sample).tolist() if corpora else [0] * len(every)
        references = {row: reference for row, reference in enumerate(every) if places[row] >= 0}
        names = ("beam", "lenpen", "max_len_a", "max_len_b")
        found = best_targets(
            self._task,
            model,
            sample,
            references,
            {name: getattr(cfg, f"generation_{name}") for name in names},
            prefix=sentences.prefix,
            pair=corpora.names[max(places)] if corpora else None,
            layout=self._layout,
        )
        texts = (
            [sentences.text(model, reference, found[row]) for row, reference in references.items()],
            [sentences.text(model, reference) for reference in references.values()],
            [places[row] for row in references],
        )
        return {statistic.name: texts for statistic in self.statistics}

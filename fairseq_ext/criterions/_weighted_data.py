"""The flags that weigh a training sentence, and log by corpus."""

import logging
from dataclasses import dataclass
from typing import Any

from fairseq.dataclass import FairseqDataclass
from omegaconf import II

from ..adapters.corpora import Corpora
from ..adapters.protocols import Task
from ..compat.older import settings_of
from ._flags import flag, flags_of, read_numbers, within

logger = logging.getLogger(__name__)

_FLAGS = ("sentence_weights", "corpus_weights", "report_by_corpus")


@dataclass
class DataConfig(FairseqDataclass):
    sentence_weights: Any = flag(None, "a file with a weight for each line of the training corpus")
    corpus_weights: Any = flag(None, "by language pair or shard, as in de-en=1,fr-en=0.5")
    report_by_corpus: bool = flag(False, "log nll_loss for each language pair or shard")
    train_subset: Any = II("dataset.train_subset")


def data_settings(cfg: DataConfig, task: Task) -> dict[str, Any]:
    """Those that are given. On the command line, a flag that the task has too is the task's."""
    given = {name: value for name in _FLAGS if (value := getattr(cfg, name))}
    for name in given.keys() & (flags_of(type(task)) if given else ()):
        if getattr(getattr(task, "args", None) or settings_of(task), name, None) == given[name]:
            logger.info(f"--{name.replace('_', '-')} is left to the task, which has such a flag")
            del given[name]
    return given


def build_corpora(settings: dict[str, Any], cfg: DataConfig, task: Task, marked: bool) -> Corpora:
    """With `marked`, validation batches too say where their rows are from."""
    weights = read_numbers("--corpus-weights", settings.get("corpus_weights"), "de-en=1,fr-en=0.5")
    for name, weight in weights.items():
        within()(f"--corpus-weights: the weight of {name!r}", weight)
    return Corpora(
        task,
        train_subset=cfg.train_subset,
        sentence_weights=settings.get("sentence_weights"),
        corpus_weights=weights,
        by_corpus=marked,
    )

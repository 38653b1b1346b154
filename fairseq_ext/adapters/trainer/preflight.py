"""Faults in a job's data that would otherwise show only after training, or never."""

from __future__ import annotations

import logging
from typing import Any

from ..corpora import check_labels, file_name, weights_in_use
from .stored import DATA_WEIGHTS
from .streams import streams_kept

logger = logging.getLogger(__name__)


def _validation_splits(trainer: Any) -> list[str]:
    settings, last = trainer.cfg.dataset, trainer.cfg.optimization.max_update
    if settings.disable_validation or 0 < last < settings.validate_after_updates:
        return []
    names = settings.valid_subset.split(",")
    return [x for x in names if x in trainer.task.datasets and x != settings.train_subset]


def _check_batches(trainer: Any, split: str) -> None:
    """fairseq first batches a validation set after an epoch, and before it saves that."""
    dummy = trainer._dummy_batch
    try:
        trainer.get_valid_iterator(split)
    except AssertionError as error:
        if "max_tokens" not in str(error):
            raise
        dataset, limit = trainer.task.dataset(split), trainer.cfg.dataset.max_tokens_valid
        longest = max(range(len(dataset)), key=dataset.num_tokens)
        name, size = (
            file_name(dataset, longest) or f"line {longest + 1}",
            dataset.num_tokens(longest),
        )
        raise ValueError(
            f"{name} of {split} has a length of {size}, and a validation batch may have {limit}; "
            f"give --max-tokens-valid {size} (dataset.max_tokens_valid={size}), or take it out"
        ) from None
    trainer.reset_dummy_batch(dummy)


def check_data(trainer: Any) -> None:
    with streams_kept():
        check_labels(trainer.task, trainer.cfg.dataset.train_subset, training=True)
        for split in _validation_splits(trainer):
            check_labels(trainer.task, split, training=False)
            _check_batches(trainer, split)


def note_weights(task: Any, stored: dict[str, Any]) -> None:
    """`stored` comes from the checkpoint, and goes into the next."""
    now = weights_in_use(task)
    if now:
        logger.info(f"the training data has {now}")
    then = stored.get(DATA_WEIGHTS, now)
    for kind in ("sentence", "corpus"):
        if f"{kind} weights" in then and f"{kind} weights" not in now:
            raise ValueError(
                f"this run was trained with {then}, and --{kind}-weights is not given; give it "
                "again, or --reset-dataloader to go on without"
            )
    if then != now:
        logger.warning(
            f"the data's weights have changed since the checkpoint, which had {then or 'none'}"
        )
    stored[DATA_WEIGHTS] = now

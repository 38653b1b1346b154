"""What a criterion keeps in a checkpoint, as `extra_state["fairseq_ext"]`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ...functional import compared, kept_lately
from ..model import KEY, PROGRESS, changed_dictionaries, fingerprints
from .precision import precision_state, restore_precision
from .streams import Streams

VERSION = 1
DATA_WEIGHTS = "data_weights"
# What earlier batches have shown of each head decides its rounding, which a resumed run repeats.
_HEADS = {"kept_heads": kept_lately, "compared_heads": compared}


def _patience() -> dict[str, Any]:
    """fairseq-train counts it in the attributes of a function."""
    command = sys.modules.get("fairseq_cli.train", sys.modules["__main__"])
    return getattr(getattr(command, "should_stop_early", None), "__dict__", {})


def _weights(trainer: Any) -> Iterator[tuple[str, Any]]:
    yield from trainer.get_model().named_parameters()
    yield from trainer.get_criterion().named_parameters("criterion")


class StoredState:
    """`data` is plain data of the criterion's parts, which a resumed run gets back."""

    def __init__(self) -> None:
        self.data: dict[str, Any] = {}
        self.streams = Streams()
        self._gathered: list[Any] = []
        self._fingerprints: dict[str, Any] = {}

    def describe(self, task: Any) -> None:
        self._fingerprints = fingerprints(task)

    def gather(self, trainer: Any, batches: Any) -> None:
        """On every rank, before one of them saves."""
        self._gathered = self.streams.gather(trainer, batches)

    def entries(self, trainer: Any) -> dict[str, Any]:
        """What to add to a checkpoint's `extra_state`."""
        resumable = not trainer.cfg.checkpoint.no_save_optimizer_state
        progress = {
            "num_updates": trainer.get_num_updates(),
            "streams": self._gathered,
            "patience": dict(_patience()),
            **{
                kind: {name: known[x] for name, x in _weights(trainer) if x in known}
                for kind, known in _HEADS.items()
            },
            "precision": precision_state(trainer) if resumable else {},
        }
        own = {**self.data, **self._fingerprints, PROGRESS: progress, "version": VERSION}
        self._gathered = []
        return {KEY: own}

    def restore(self, trainer: Any, extra_state: Mapping[str, Any], meters: bool) -> None:
        stored = extra_state.get(KEY, {})
        # Taken out, since fairseq-train keeps `extra_state` until it ends.
        progress = stored.pop(PROGRESS, {})
        weights = stored.pop(DATA_WEIGHTS, None)
        self.data.update(stored if meters else {})
        if weights is not None and not trainer.cfg.checkpoint.reset_dataloader:
            self.data[DATA_WEIGHTS] = weights
        # A release that knows no such entry hands an earlier update's on.
        if progress.get("num_updates") == trainer.get_num_updates():
            restore_precision(trainer, progress["precision"])
            for kind, known in _HEADS.items():
                saved = progress.get(kind, {})
                known.update({x: saved[name] for name, x in _weights(trainer) if name in saved})
            in_mid_epoch = bool(extra_state["train_iterator"].get("iterations_in_epoch"))
            self.streams.resume(trainer, progress["streams"], in_mid_epoch)
            _patience().update(progress["patience"] if meters else {})

    def changed_dictionaries(self, extra_state: Mapping[str, Any]) -> str:
        return " and ".join(changed_dictionaries(self._fingerprints, extra_state))

    def check(self, extra_state: Mapping[str, Any], path: str) -> None:
        """Raise if the run in `path` cannot go on with today's data."""
        stored = extra_state.get(KEY, {})
        if stored.get("version", VERSION) > VERSION:
            raise ValueError(f"{path} has format version {stored['version']}; upgrade fairseq-ext")
        if changed := self.changed_dictionaries(extra_state):
            raise ValueError(
                f"cannot resume {path}: the data's {changed} changed since it was "
                "saved, so the same numbers now mean other words or labels. Give the original "
                "data, or start afresh in another --save-dir. To fine-tune all the same, use "
                "--finetune-from-model, or --reset-optimizer with the other --reset flags"
            )

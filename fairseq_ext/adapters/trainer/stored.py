"""What a criterion keeps in a checkpoint, as `extra_state["fairseq_ext"]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..model import KEY, changed_dictionaries, fingerprints

VERSION = 1


class StoredState:
    """`data` is plain data of the criterion's parts, which a resumed run gets back."""

    def __init__(self) -> None:
        self.data: dict[str, Any] = {}
        self._fingerprints: dict[str, Any] = {}

    def describe(self, task: Any) -> None:
        self._fingerprints = fingerprints(task)

    def save(self, extra_state: dict[str, Any]) -> None:
        extra_state[KEY] = {**self.data, **self._fingerprints, "version": VERSION}

    def restore(self, extra_state: Mapping[str, Any]) -> None:
        self.data.update(extra_state.get(KEY, {}))

    def check(self, extra_state: Mapping[str, Any], path: str) -> None:
        """Raise if the run in `path` cannot go on with today's data."""
        stored = extra_state.get(KEY, {})
        if stored.get("version", VERSION) > VERSION:
            raise ValueError(f"{path} has format version {stored['version']}; upgrade fairseq-ext")
        if changed := changed_dictionaries(self._fingerprints, extra_state):
            raise ValueError(
                f"cannot resume {path}: the data's {' and '.join(changed)} changed since it was "
                "saved, so the same numbers now mean other words or labels. Give the original "
                "data, or start afresh in another --save-dir. To fine-tune all the same, use "
                "--finetune-from-model, or --reset-optimizer with the other --reset flags"
            )

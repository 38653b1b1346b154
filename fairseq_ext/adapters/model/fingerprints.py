"""Digests of a task's dictionaries, by which a checkpoint knows the data that it was trained on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

KEY = "fairseq_ext"
"""Our entry in a checkpoint's `extra_state`."""
PROGRESS = "progress"
"""Within that, what only resuming needs."""

# The last two are those of the multilingual tasks and of HuBERT.
_DICTIONARIES = (
    "source_dictionary",
    "target_dictionary",
    "label_dictionary",
    "dicts",
    "dictionaries",
)


def _digest(symbols: Iterable[object]) -> str:
    text = "\n".join(map(str, symbols))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _digests(task: Any) -> dict[str, str]:
    """One for each list by which the task turns words or labels into numbers."""
    found: dict[str, Any] = {}
    for name in _DICTIONARIES:
        with suppress(NotImplementedError, AttributeError):
            value = getattr(task, name)
            if isinstance(value, Mapping | list):
                parts = value.items() if isinstance(value, Mapping) else enumerate(value)
                found.update({f"dictionary {key}": part for key, part in parts})
            else:
                found[name.replace("_", " ")] = value
    return {name: _digest(x.symbols) for name, x in found.items() if hasattr(x, "symbols")}


def fingerprints(task: Any) -> dict[str, Any]:
    digests = _digests(task)
    if not {"source dictionary", "label dictionary"} <= digests.keys():
        return {"dictionaries": digests}
    joint = _digest([*task.source_dictionary.symbols, *task.label_dictionary.symbols])
    return {"dictionaries": digests, "data_fingerprint": joint}


def changed_dictionaries(current: Mapping[str, Any], extra_state: Mapping[str, Any]) -> list[str]:
    """Those whose `current` fingerprints differ from the ones in a checkpoint."""
    stored = extra_state.get(KEY, {})
    then, now = stored.get("dictionaries", {}), current["dictionaries"]
    changed = [name for name in then if now.get(name, then[name]) != then[name]]
    # Checkpoints of classifiers may have this one alone.
    joint = stored.get("data_fingerprint")
    if not changed and joint and joint != current.get("data_fingerprint", joint):
        return ["dictionary or labels"]
    return changed

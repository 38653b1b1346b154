"""Which repairs a run has, and the line in the log with which one says that it changes numbers."""

from __future__ import annotations

import logging
import os

from .faults import FAULTS, LASTING, OF_ONE_RANK

SWITCH = "FAIRSEQ_EXT_NO_REPAIRS"
ADD = "FAIRSEQ_EXT_ADD_REPAIRS"

_left_out: set[str] = set()
_said: set[str] = set()


def _named_in(variable: str) -> set[str]:
    return set(os.environ.get(variable, "").replace(",", " ").split())


def is_enabled(name: str) -> bool:
    return not {"1", "all", name} & _named_in(SWITCH)


def in_force() -> list[str]:
    """The lasting repairs that this run has."""
    return [name for name in LASTING if is_enabled(name) and name not in _left_out]


def start_run(repairs: set[str]) -> None:
    """Keep to these of the lasting repairs, and to those that the user adds."""
    if unknown := _named_in(ADD) - LASTING.keys():
        raise ValueError(
            f"{ADD} names {', '.join(sorted(unknown))}; choose from {', '.join(LASTING)}"
        )
    _left_out.clear()
    _left_out.update(LASTING.keys() - repairs - _named_in(ADD))


def _line(name: str) -> str:
    if name not in _left_out:
        # Each line's setting takes in the earlier ones, so that the last undoes them all.
        off = ",".join(sorted(_named_in(SWITCH) | (_said - _left_out)))
        return (
            f"the repair {name} changes this job's numbers: in fairseq, {FAULTS[name]}. "
            f"For fairseq's numbers, set {SWITCH}={off}"
        )
    how = f"set {ADD}={name}"
    if name == "amp-unscaling":
        how = "give --reset-optimizer, since the steps would otherwise grow"
    return (
        f"the repair {name} is left out, since this run began without it, so {FAULTS[name]}. "
        f"To add it, {how}"
    )


def mends(name: str) -> bool:
    """Whether to mend a fault that this job has just been found to have. Logs that, once."""
    if name not in _said:
        _said.add(name)
        # fairseq shows only the warnings of any rank but the first.
        level = logging.WARNING if name in OF_ONE_RANK else logging.INFO
        logging.getLogger("fairseq_ext").log(level, _line(name))
    return name not in _left_out

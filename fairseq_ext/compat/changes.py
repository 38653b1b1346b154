"""Which repairs may change a job's numbers, and the line in the log with which each says so."""

from __future__ import annotations

import logging
import os

SWITCH = "FAIRSEQ_EXT_NO_REPAIRS"
ADD = "FAIRSEQ_EXT_ADD_REPAIRS"

# These last for a whole run, so one that began without them goes on without them.
LASTING = {
    "amp-unscaling": "--amp divides the gradients by the loss scale twice",
    "stale-loader": "the loader keeps the first epoch's masks or order",
    "stale-crops": "random_crop takes the same crops in every epoch",
    "long-lines": "the size of a line of over 65,535 tokens wraps around",
    "last-batch": "a last batch is dropped unless its size is a round number",
}
_OF_THE_JOB = {
    "racing-masks": "two threads draw from one random stream",
    "remainder-resume": "a resumed epoch ends early under --skip-remainder-batch",
    "numpy-offsets": "offsets past 2 GiB wrap around",
    "torchrun-variables": "each of torchrun's ranks trains alone",
    "fp16-on-cpu": "--fp16 --cpu never updates the model",
}
_OF_ONE_RANK = {
    "legacy-ddp-recovery": "a rank sends no more gradients once a batch has failed",
    "fp16-recovery": "a rank whose batch has failed ignores the others' gradients",
    "amp-recovery": "a rank steps although another's shard has overflowed",
}
_FAULTS = {**LASTING, **_OF_THE_JOB, **_OF_ONE_RANK}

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
            f"the repair {name} changes this job's numbers: in fairseq, {_FAULTS[name]}. "
            f"For fairseq's numbers, set {SWITCH}={off}"
        )
    how = f"set {ADD}={name}"
    if name == "amp-unscaling":
        how = "give --reset-optimizer, since the steps would otherwise grow"
    return (
        f"the repair {name} is left out, since this run began without it, so {_FAULTS[name]}. "
        f"To add it, {how}"
    )


def mends(name: str) -> bool:
    """Whether to mend a fault that this job has just been found to have. Logs that, once."""
    if name not in _said:
        _said.add(name)
        # fairseq shows only the warnings of any rank but the first.
        level = logging.WARNING if name in _OF_ONE_RANK else logging.INFO
        logging.getLogger("fairseq_ext").log(level, _line(name))
    return name not in _left_out

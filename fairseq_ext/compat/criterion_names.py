"""Our criterions' names. Under `fused_x`, a project's code that asks for the name finds `x`."""

from __future__ import annotations

import sys
from argparse import Namespace
from types import ModuleType
from typing import Any

from .imports import around

PREFIX = "fused_"
# Listed here so that a job with any other criterion imports nothing of ours.
CRITERIONS = (
    "contrastive",
    "fused_cross_entropy",
    "fused_ctc",
    "fused_distillation",
    "fused_hubert",
    "fused_label_smoothed_cross_entropy",
    "fused_label_smoothed_cross_entropy_with_alignment",
    "fused_label_smoothed_cross_entropy_with_ctc",
    "fused_masked_lm",
    "fused_rdrop",
    "fused_wav2vec",
    "label_smoothed_cross_entropy_r3f",
    "sentence_prediction_r3f",
    "weighted_model_loss",
)
# Each module's function that is handed the job's config, or a part of it.
ENTRIES = {
    "fairseq.tasks": "setup_task",
    "fairseq.models": "build_model",
    "fairseq.criterions": "build_criterion",
}
# These look the criterion up in order to build it.
_BUILDERS = ("fairseq.registry", "fairseq.dataclass.", "fairseq_ext.", "_fairseq_ext")
_NO_DROP_INS = ("fused_distillation", "fused_rdrop")
_in_use: set[str] = set()


class _EitherName(str):
    """`fused_x`, which also equals `x`. A checkpoint gets plain text."""

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.removeprefix(PREFIX))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        # fairseq's registry has both names, and a project's own dict or set has only `x`.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return hash(str(self) if asker.startswith(_BUILDERS) else self.removeprefix(PREFIX))

    def startswith(self, *args: Any) -> bool:
        return str(self).startswith(*args) or self.removeprefix(PREFIX).startswith(*args)

    def __deepcopy__(self, _: Any) -> _EitherName:
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return "".__class__, (str(self),)


def _stands_in(name: str) -> bool:
    """Whether it is our version of another criterion, and not a project's own `fused_x`."""
    known = getattr(sys.modules.get("fairseq.criterions"), "CRITERION_REGISTRY", {})
    if not name.startswith(PREFIX) or name.removeprefix(PREFIX) not in known:
        return False
    if name in known and "fuses" in vars(known[name]):
        return True
    if name in known and not known[name].__module__.startswith("fairseq_ext."):
        return False
    return name not in _NO_DROP_INS and (name in CRITERIONS or name not in known)


def _disguise(value: Any) -> Any:
    if isinstance(value, Namespace):
        for key in vars(value).keys() & {"criterion", "_name"}:
            setattr(value, key, _disguise(getattr(value, key)))
    return _EitherName(value) if type(value) is str and value in _in_use else value


def _disguise_in_configs() -> None:
    """A config holds only plain text, so the name is changed as it is read."""
    from omegaconf import DictConfig

    @around(DictConfig, "_get_impl")
    def get(get: Any, *args: Any, **options: Any) -> Any:
        value = get(*args, **options)
        return _disguise(value) if isinstance(value, str | Namespace) else value

    @around(DictConfig, "_set_item_impl")
    def put(put: Any, self: Any, key: Any, value: Any) -> None:
        put(self, key, str(value) if isinstance(value, _EitherName) else value)


def _criterion_of(cfg: Any) -> str:
    from omegaconf import DictConfig

    if not isinstance(cfg, DictConfig):
        return str(getattr(cfg, "criterion", ""))
    criterion = cfg._get_root()._get_node("criterion", validate_access=False)
    # Nodes are read as they are stored, since a half-made config may not resolve yet.
    value = None if criterion is None else criterion._value()
    if isinstance(value, dict):
        value = value.get("_name")
    return str(getattr(value, "_name", value))


def _note_name(enter: Any, cfg: Any, *args: Any, **options: Any) -> Any:
    if _stands_in(name := _criterion_of(cfg)):
        if not _in_use:
            _disguise_in_configs()
        _in_use.add(name)
        _disguise(cfg)
    return enter(cfg, *args, **options)


def answer_to_both_names(module: ModuleType) -> bool:
    """Tasks, models and trainers test the name, as LSTMs do for `adaptive_loss`."""
    around(module, ENTRIES[module.__name__])(_note_name)
    # Training begins with this. It is wrapped late, as another repair hides the criterion from it.
    initialize = sys.modules["fairseq.dataclass.initialize"]
    if module.__name__ == "fairseq.tasks" and hasattr(initialize, "add_defaults"):
        around(initialize, "add_defaults")(_note_name)
    return True

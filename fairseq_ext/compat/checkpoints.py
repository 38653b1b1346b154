"""Checkpoint loading that stays within torch's restricted unpickler."""

from __future__ import annotations

import importlib
import os
import pickle
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

from .imports import Overlay
from .older import class_if_any

TRUSTED = "FAIRSEQ_EXT_TRUSTED_CLASSES"
LOADING_MODULES = (
    "fairseq.checkpoint_utils",
    "fairseq.distributed.utils",
    "fairseq.models.speech_to_text.xm_transformer",
)
_PARSING_ERRORS = (UnpicklingError, EOFError, IndexError, KeyError, UnicodeError, struct.error)
_DAMAGE = "PytorchStreamReader|unexpected EOF|magic number|Errno 22|Expected hasRecord"

# Plain data holders that fairseq has written into checkpoints, or sends to other ranks on resume.
_METERS = ("AverageMeter", "StopwatchMeter", "TimeMeter")
_STORED = {
    "argparse": ("Namespace",),
    "builtins": ("bool", "dict", "float", "int", "list", "str"),
    "collections": ("defaultdict",),
    "typing": ("Any",),
    "omegaconf.base": ("ContainerMetadata", "Metadata"),
    "omegaconf.dictconfig": ("DictConfig",),
    "omegaconf.listconfig": ("ListConfig",),
    "omegaconf.nodes": ("AnyNode", "BooleanNode", "FloatNode", "IntegerNode", "StringNode"),
    "fairseq.data.dictionary": ("Dictionary",),
    "fairseq.distributed.utils": ("_TensorPlaceholder",),
    "fairseq.logging.meters": _METERS,
    "fairseq.meters": _METERS,
}


def _fairseq_globals() -> list[tuple[Any, str]]:
    import numpy as np

    allowed = [
        (class_if_any(path), path)
        for module, names in _STORED.items()
        for path in (f"{module}.{name}" for name in names)
    ]
    # Python 2's names, which pickle protocol 2 still writes.
    allowed += [(int, "builtins.long"), (str, "builtins.unicode")]
    # Meters hold numpy values after --eval-bleu. Numeric dtypes only: an object array holds code.
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    classes: list[type] = [np.ndarray, np.dtype, *dtypes]
    allowed += [(cls, f"{cls.__module__}.{cls.__name__}") for cls in classes]
    examples: list[Any] = [np.zeros(0), np.float64(0)]
    for example in examples:
        rebuild = example.__reduce__()[0]
        allowed += [
            (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}") for core in ("core", "_core")
        ]
    return allowed


def _trusted_globals() -> list[tuple[Any, str]]:
    allowed = []
    for path in os.environ.get(TRUSTED, "").replace(",", " ").split():
        module, _, name = path.rpartition(".")
        try:
            allowed.append((getattr(importlib.import_module(module), name), path))
        except (ImportError, AttributeError, ValueError) as error:
            raise UnpicklingError(
                f"{TRUSTED} names {path!r}, which cannot be imported ({error}); "
                "give importable names such as package.module.Class, separated by commas"
            ) from None
    return allowed


def _explain(name: object, error: Exception) -> str | None:
    """None if the file is not to blame."""
    text = str(error)
    reason = text.partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    if refused := re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", text):
        needed = refused[1] or refused[2]
        return (
            f"{name} was not loaded: it needs {needed}, and unpickling an unknown class or "
            "function can run any code. If you trust the file and that name, set "
            f"{TRUSTED}={needed} (separate several with commas)."
        )
    if reason == f"Unsupported operand {pickle.FRAME[0]}":
        return (
            f"{name} was saved with pickle protocol 4 or later, which torch's restricted unpickler "
            "cannot read. Have it saved again with torch.save's default protocol."
        )
    if "not in the zipfile format" in text:
        return (
            f"{name} is truncated, damaged or not a PyTorch checkpoint, or else it has the format "
            "from before PyTorch 1.6, which this torch cannot load safely. To convert that, run "
            "`fairseq-ext average FILE --output NEW` with torch 2.13."
        )
    if "TorchScript" in text:
        return f"{name} is a TorchScript archive; give the checkpoint that it was made from."
    if isinstance(error, _PARSING_ERRORS) or re.search(_DAMAGE, text):
        detail = reason or text.partition(". ")[0] or type(error).__name__
        return (
            f"{name} is truncated, damaged or not a PyTorch checkpoint ({detail}). It was left as "
            "it is. Copy it again, or use an earlier checkpoint."
        )
    return None


def _is_restricted_by_default() -> bool:
    import torch

    # Builds such as 2.6.0a0 are, although they compare as older than 2.6.
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 6)


def _load(file: Any, *args: Any, **options: Any) -> Any:
    """`torch.load`, allowing what fairseq stores for this call alone.

    `weights_only` stays as the caller or the user's environment has chosen it.
    """
    import torch

    already = torch.serialization.get_safe_globals()
    # Leaving the block withdraws what it added, which must not include the user's own entries.
    extra: list[Any] = [
        entry for entry in _fairseq_globals() + _trusted_globals() if entry not in already
    ]
    try:
        with torch.serialization.safe_globals(extra):
            return torch.load(file, *args, **options)
    except Exception as error:
        if (message := _explain(getattr(file, "name", file), error)) is None:
            raise
        # torch's own message would advise turning the protection off.
        raise UnpicklingError(message) from None


def safe_load(file: Any, **options: Any) -> Any:
    """For our own commands: restricted, whatever fairseq would choose, if torch can do that."""
    if _is_restricted_by_default():
        return _load(file, **{**options, "weights_only": True})
    return sys.modules["torch"].load(file, **options)


def load_safely(module: ModuleType) -> bool:
    if not _is_restricted_by_default():
        return False
    vars(module)["torch"] = Overlay(sys.modules["torch"], load=_load)
    return True


@contextmanager
def editing_loaded(edit: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Have fairseq's trainer pass each checkpoint that it reads to `edit`."""
    names = vars(sys.modules["fairseq.trainer"])
    checkpoints = names["checkpoint_utils"]

    def load(*args: Any, **options: Any) -> Any:
        edit(state := checkpoints.load_checkpoint_to_cpu(*args, **options))
        return state

    names["checkpoint_utils"] = Overlay(checkpoints, load_checkpoint_to_cpu=load)
    try:
        yield
    finally:
        names["checkpoint_utils"] = checkpoints


def start_criterion_afresh(module: ModuleType) -> bool:
    """Fine-tuning fails if the criterion has parameters that the earlier run's lacked."""
    load = module.Trainer.load_checkpoint

    @wraps(load)
    def load_checkpoint(
        self: Any, filename: str, reset_optimizer: bool = False, *args: Any, **options: Any
    ) -> Any:
        def fill_in(state: dict[str, Any]) -> None:
            if reset_optimizer and module.utils.has_parameters(self.get_criterion()):
                own, stored = self.get_criterion().state_dict(), state.get("criterion") or {}
                if fresh := [name for name in own if name not in stored]:
                    module.logger.info(f"the criterion's {', '.join(fresh)} start afresh")
                    kept = {name: stored[name] for name in own.keys() & stored.keys()}
                    state["criterion"] = {**own, **kept}

        with editing_loaded(fill_in):
            return load(self, filename, reset_optimizer, *args, **options)

    module.Trainer.load_checkpoint = load_checkpoint
    return True

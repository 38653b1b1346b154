"""Checkpoint loading that stays within torch's restricted unpickler."""

from __future__ import annotations

import importlib
import os
import re
import sys
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

from .imports import Overlay

TRUSTED = "FAIRSEQ_EXT_TRUSTED_CLASSES"
LOADING_MODULES = (
    "fairseq.checkpoint_utils",
    "fairseq.distributed.utils",
    "fairseq.models.speech_to_text.xm_transformer",
)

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
        (getattr(importlib.import_module(module), name), f"{module}.{name}")
        for module, names in _STORED.items()
        for name in names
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


def _explain(name: object, error: Exception) -> str:
    reason = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    refused = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", str(error))
    if refused is None:
        detail = reason or str(error).partition(". ")[0] or type(error).__name__
        return (
            f"{name} is truncated, damaged or not a PyTorch checkpoint ({detail}). It was left as "
            "it is. Copy it again, or use an earlier checkpoint."
        )
    needed = refused[1] or refused[2]
    return (
        f"{name} was not loaded: it needs {needed}, and unpickling an unknown class or function "
        f"can run any code. If you trust the file and that name, set {TRUSTED}={needed} "
        "(separate several with commas)."
    )


def safe_load(file: Any, **options: Any) -> Any:
    """`torch.load` with `weights_only=True`, allowing what fairseq stores for this call alone."""
    import torch

    already = torch.serialization.get_safe_globals()
    # Leaving the block withdraws what it added, which must not include the user's own entries.
    extra: list[Any] = [
        entry for entry in _fairseq_globals() + _trusted_globals() if entry not in already
    ]
    try:
        with torch.serialization.safe_globals(extra):
            return torch.load(file, **{**options, "weights_only": True})
    except (FileNotFoundError, PermissionError, IsADirectoryError, MemoryError):
        raise
    except Exception as error:
        # torch's own message would advise turning the protection off.
        raise UnpicklingError(_explain(getattr(file, "name", file), error)) from None


def load_safely(module: ModuleType) -> bool:
    torch = sys.modules["torch"]
    if torch.__version__ < "2.6":  # torch compares these as versions
        return False
    vars(module)["torch"] = Overlay(torch, load=safe_load)
    return True

"""What differs in a project's own copy of fairseq, from before 0.12.

Nearly all of them call themselves 1.0.0a0, so a copy is asked what it has, never for its version.
"""

from __future__ import annotations

import collections.abc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any

from .imports import Overlay, lent, source_has

_ABSTRACT = ("Callable", "Collection", "Iterable", "Mapping", "MutableMapping", "Sequence")


@contextmanager
def abstract_collections(importing: str) -> Iterator[None]:
    """The schedulers import `collections.Collection`, which Python 3.10 removed."""
    needed = _ABSTRACT if importing.startswith("fairseq.optim.") else ()
    with lent(collections, {name: getattr(collections.abc, name) for name in needed}):
        yield


@contextmanager
def numpy_float(importing: str) -> Iterator[None]:
    """One module uses `np.float` as it is imported, before it can be given another numpy."""
    if importing != "fairseq.data.indexed_dataset":
        yield
        return
    with lent(importlib.import_module("numpy"), {"float": float}):
        yield


def accept_imported_user_dir(module: ModuleType) -> bool:
    """A --user-dir that is imported already is refused, even if it came from that very folder."""
    load = module.import_user_module
    if source_has(load, "__path__"):
        return False

    @wraps(load)
    def import_user_module(args: Any) -> None:
        folder = os.path.abspath(getattr(args, "user_dir", None) or "/")
        if folder not in getattr(sys.modules.get(os.path.basename(folder)), "__path__", ()):
            load(args)

    vars(module)["import_user_module"] = import_user_module
    return True


def _copy_input(_layer: Any, inputs: tuple[Any, ...]) -> Any:
    return inputs[0].clone()


def keep_convolved_input(module: ModuleType) -> bool:
    """wav2vec 2.0 adds its positions in place, to the input that their convolution has saved."""
    encoder = module.TransformerEncoder
    if not source_has(encoder, "x += x_conv"):
        return False
    init = encoder.__init__

    @wraps(init)
    def init_with_copy(self: Any, *args: Any, **options: Any) -> None:
        init(self, *args, **options)
        self.pos_conv.register_forward_pre_hook(_copy_input)

    encoder.__init__ = init_with_copy
    return True


def _folder() -> str:
    return next(iter(getattr(sys.modules.get("fairseq"), "__path__", ())), "")


def is_too_old() -> bool:
    """Its trainer and its configs are built otherwise. It may be asked while fairseq imports."""
    folder = _folder()
    return os.path.isdir(folder) and not os.path.isdir(os.path.join(folder, "distributed"))


def refuse_if_too_old() -> None:
    if is_too_old():
        raise ImportError(
            f"the fairseq in {_folder()} is too old for fairseq-ext's criterions, which need a "
            "copy from February 2021 or later"
        )


def class_if_any(path: str) -> Any:
    """A class of fairseq's. If this copy lacks it, an empty one that has no instances."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (AttributeError, ModuleNotFoundError):
        return type(name, (), {})


def settings_of(task: Any) -> Any:
    """A task that has no dataclass, as most had not, keeps them under another name."""
    return getattr(task, "cfg", None) or getattr(task, "args", None)


def transcript(dataset: Any, index: int) -> str:
    """An `AddTargetDataset`'s label as text. Before it could be compressed, it came encoded."""
    return (
        dataset.get_label(index) if hasattr(dataset, "text_compressor") else dataset.labels[index]
    )


def speech_target(dataset: Any, index: int) -> str:
    """A `SpeechToTextDataset`'s target, in subwords."""
    if hasattr(dataset, "get_tokenized_tgt_text"):
        return dataset.get_tokenized_tgt_text(index)
    return dataset.tokenize_text(dataset.tgt_texts[index])


def smooths_over_all() -> bool:
    """Until 3 February 2021, the true class got a share of the smoothing mass too."""
    module = importlib.import_module("fairseq.criterions.label_smoothed_cross_entropy")
    return source_has(module, "epsilon / lprobs.size(-1)")


def with_sums(metrics: Any) -> Any:
    """`fairseq.logging.metrics`, which has had `log_scalar_sum` since May 2021."""
    if hasattr(metrics, "log_scalar_sum"):
        return metrics

    def log_scalar_sum(key: str, value: Any, **options: Any) -> None:
        metrics.log_scalar(key, value, **options)
        for meters in metrics.get_active_aggregators():
            meters[key].count = 1  # so that its mean is its sum

    return Overlay(metrics, log_scalar_sum=log_scalar_sum)


def is_checkpointed(module: Any) -> bool:
    """Whether --checkpoint-activations wraps it. At first that left no mark but on `forward`."""
    forward = vars(module).get("forward")
    name = getattr(getattr(forward, "func", forward), "__name__", None)
    return hasattr(module, "precheckpoint_forward") or name == "_checkpointed_forward"


def stored_config(settings: dict[str, Any]) -> Any:
    """As a checkpoint must hold it. Early in 2021, that could not be a plain dict."""
    from fairseq.dataclass.utils import OmegaConf

    load = importlib.import_module("fairseq.checkpoint_utils").load_checkpoint_to_cpu
    return settings if source_has(load, "OmegaConf.create") else OmegaConf.create(settings)


def features_of(result: Any) -> Any:
    """From wav2vec 2.0's `extract_features`, which at first returned nothing else."""
    return result[0] if isinstance(result, tuple) else result


def is_fsdp(trainer: Any) -> bool:
    return trainer.cfg.distributed_training.ddp_backend == "fully_sharded"


def ctc_task() -> str:
    """Until July 2021, one task both pre-trained and fine-tuned wav2vec 2.0."""
    known = importlib.import_module("fairseq.tasks").TASK_REGISTRY
    return "audio_finetuning" if "audio_finetuning" in known else "audio_pretraining"


def keep_task_state_apart(task: Any) -> None:
    """Before a second task is made. In some copies, all of them share their dictionaries.

    That is not repaired for every job, since AV-HuBERT counts on it.
    """
    state = getattr(task, "state", None)
    for name in vars(type(state)).keys() & {"_state", "_factories"}:
        vars(state).setdefault(name, getattr(state, name))
        setattr(type(state), name, {})

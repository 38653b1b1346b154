"""Opening a checkpoint that the user has named, safely and with errors that say what it is."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from fairseq import checkpoint_utils, models, tasks

from ...compat.checkpoints import safe_load
from ...compat.imports import Overlay
from ...compat.speech import examples_folder
from ...files import InputError
from .fingerprints import changed_dictionaries, fingerprints
from .token_ids import dictionary_ids


def read_raw(path: Path, **options: Any) -> dict[str, Any]:
    """As it is stored. `options` are those of `torch.load`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file; give a checkpoint such as checkpoint_best.pt")
    try:
        state = safe_load(str(path), map_location="cpu", **options)
    except UnpicklingError as error:
        raise InputError(str(error)) from None
    if not isinstance(state, dict):
        held = f"a bare {type(state).__name__}"
    elif not isinstance(state.get("model"), Mapping):
        held = f"a bare state dict, or other entries ({', '.join(map(str, list(state)[:3]))})"
    elif not (state.get("cfg") or state.get("args")):
        held = "weights but no config"
    elif not state.get("optimizer_history") and "best_loss" not in state:
        held = "no optimizer_history"
    else:
        return state
    raise InputError(
        f"{path} is not a fairseq checkpoint: it holds {held}. Give a file that fairseq-train "
        "wrote, or convert a Hugging Face model with `fairseq-ext import-hf`"
    )


def read_checkpoint(path: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """With fairseq's upgrades of old checkpoints, which always leave a `cfg`."""
    state, torch = read_raw(path), checkpoint_utils.torch
    # fairseq has no way in but by its own `torch.load`, which on its main branch is unrestricted.
    checkpoint_utils.torch = Overlay(torch, load=lambda *_, **__: state)
    try:
        return checkpoint_utils.load_checkpoint_to_cpu(str(path), overrides)
    finally:
        checkpoint_utils.torch = torch


def restore_task_state(task: Any, state: Mapping[str, Any]) -> None:
    """A speech task keeps its dictionaries in the checkpoint."""
    if state.get("task_state"):
        task.load_state_dict(state["task_state"])


def build_stored_model(task: Any, cfg: Any) -> Any:
    """As fairseq does for a checkpoint, whose config may have keys that the model has lost."""
    known = "from_checkpoint" in inspect.signature(task.build_model).parameters
    try:
        return task.build_model(cfg, **({"from_checkpoint": True} if known else {}))
    except FileNotFoundError as error:
        raise InputError(
            f"the checkpoint's model is built from {error.filename}, which does not exist; put "
            "that file back"
        ) from None


def _check_registered(cfg: Any, path: Path) -> None:
    """The task and the model, and those of the encoder that a recogniser was built from."""
    known = {*tasks.TASK_REGISTRY, *models.MODEL_REGISTRY, *models.ARCH_MODEL_REGISTRY}
    for part in (getattr(cfg, "model", None), getattr(cfg, "task", None)):
        if (name := getattr(part, "_name", None)) and name not in known:
            example = examples_folder() / name.partition("_")[0]
            where = example if example.is_dir() else "DIR, the package that defines it"
            raise InputError(f"{path} needs {name}, which fairseq lacks; give --user-dir {where}")
        if encoder := getattr(part, "w2v_args", None):
            _check_registered(encoder, path)


class Trained:
    """A checkpoint's task and model, with the dictionaries of its own data folder or of `data`.

    Those of `settings` that its task has are changed, and `replaced` has what they were.
    """

    def __init__(self, path: Path, data: Path | None, **settings: Any) -> None:
        state = read_checkpoint(path)
        self.path, self.cfg = path, state["cfg"]
        self.data = data or Path(getattr(self.cfg.task, "data", None) or "")
        self.cfg.task.data = str(self.data)
        own = self.cfg.task
        names = settings.keys() & (own if isinstance(own, Mapping) else vars(own)).keys()
        self.replaced = {name: getattr(own, name) for name in names}
        for name in names:
            setattr(own, name, settings[name])
        _check_registered(self.cfg, path)
        try:
            self.task = tasks.setup_task(self.cfg.task)
            restore_task_state(self.task, state)
            # Some tasks read their dictionaries only now.
            current = fingerprints(self.task)
        except FileNotFoundError as error:
            raise InputError(
                f"{error.filename} does not exist; give the data folder that the checkpoint was "
                "trained on with --data"
            ) from None
        except (ValueError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"cannot read the dictionaries in {self.data} ({reason}); give a whole copy of "
                "that folder with --data"
            ) from None
        weights = state["model"]
        changed = changed_dictionaries(current, state["extra_state"])
        sizes = {len(w) for name, w in weights.items() if name.endswith("embed_tokens.weight")}
        words = self.task.source_dictionary
        if changed or (words and sizes and len(words) not in sizes):
            raise InputError(
                f"{self.data} has other words or labels than {path} was trained on; give the "
                "original data folder with --data"
            )
        # Loading makes up a random head without complaint.
        head = getattr(self.cfg.task, "classification_head_name", None)
        has_head = f"classification_heads.{head}.out_proj.bias" in weights
        self.classification_head: str | None = head if has_head else None
        self.model = build_stored_model(self.task, self.cfg.model)
        try:
            self.model.load_state_dict(weights, model_cfg=self.cfg.model)
        except RuntimeError as error:
            detail = re.sub(r'(?<="), ".*', " and others", str(error).split("\n")[:2][-1].strip())
            needed = "the fairseq or the --user-dir that trained it"
            if "adapter" in detail:
                needed = "fairseq's main branch, which has MMS's adapters"
            raise InputError(
                f"{path} does not fit the model that this fairseq builds ({detail}); use {needed}"
            ) from None
        self.model.eval()

    def ids_for(self, tokeniser: Any) -> list[int] | None:
        """This model's id for each of a Hugging Face tokeniser's; None if they are the same."""
        return dictionary_ids(tokeniser, self.task.source_dictionary, self.cfg.get("bpe"))

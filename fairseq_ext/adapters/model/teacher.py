"""Frozen models from checkpoints, which share the student's dictionaries."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from fairseq import tasks, utils
from fairseq.models import FairseqMultiModel

from ...compat.older import keep_task_state_apart, settings_of
from .checkpoints import build_stored_model, read_checkpoint, restore_task_state
from .classes import class_names
from .wrappers import weights

_teachers: WeakSet[Any] = WeakSet()


def is_teacher(model: Any) -> bool:
    return model in _teachers


def _language_pairs(task: Any) -> list[str]:
    languages = (getattr(settings_of(task), f"{side}_lang", None) for side in ("source", "target"))
    return list(getattr(task, "lang_pairs", None) or ["{}-{}".format(*languages)])


def _symbols(task: Any, side: str, language: str) -> Sequence[str]:
    by_language = getattr(task, "dicts", {})
    if language in by_language:
        return by_language[language].symbols
    return getattr(getattr(task, f"{side}_dictionary"), "symbols", ())


def _check_dictionaries(teacher_task: Any, task: Any, path: str) -> None:
    sides = (zip(("source", "target"), x.split("-"), strict=False) for x in _language_pairs(task))
    for side, language in sorted(set(chain(*sides)), reverse=True):
        theirs, ours = (_symbols(owner, side, language) for owner in (teacher_task, task))
        for index, pair in enumerate(zip_longest(theirs, ours)):
            if pair[0] != pair[1]:
                teacher, student = ("nothing" if word is None else repr(word) for word in pair)
                raise ValueError(
                    f"the teacher {path} has another {side} dictionary: at index {index} it has "
                    f"{teacher} and the student has {student}; preprocess the student's data with "
                    "the teacher's dictionaries (--srcdict, --tgtdict)"
                )


def _check_classifier(teacher_task: Any, task: Any, state: Any, path: str) -> None:
    def outputs(owner: Any) -> object:
        regression = settings_of(owner).regression_target
        return f"{settings_of(owner).num_classes} numbers" if regression else class_names(owner)

    head = settings_of(task).classification_head_name
    # Loading makes up a random head without complaint.
    trained = any(name.startswith(f"classification_heads.{head}.") for name in state["model"])
    if not (trained and hasattr(teacher_task, "label_dictionary")):
        raise ValueError(
            f"the teacher {path} has no classification head named {head!r}; give a classifier "
            "that was trained on the student's labels"
        )
    if (theirs := outputs(teacher_task)) != (ours := outputs(task)):
        raise ValueError(
            f"the teacher {path} predicts {theirs} and the student {ours}; train both on one "
            "data folder"
        )


def _normalize_clips(_model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """As the dataset would have, each over its own samples."""
    source, padding = kwargs["source"], kwargs.get("padding_mask")
    live = torch.ones_like(source, dtype=torch.bool) if padding is None else ~padding
    count = live.sum(1, keepdim=True)
    centred = (source.float() - (source.float() * live).sum(1, keepdim=True) / count) * live
    scale = (centred.square().sum(1, keepdim=True) / count + 1e-5).rsqrt()
    return args, {**kwargs, "source": (centred * scale).to(source.dtype)}


def _match_audio(model: Any, teacher_task: Any, task: Any, path: str) -> None:
    (own_rate, own), (rate, given) = (
        (getattr(settings_of(x), "sample_rate", None), getattr(settings_of(x), "normalize", None))
        for x in (teacher_task, task)
    )
    if None in (own_rate, rate):
        return
    if own_rate != rate:
        raise ValueError(
            f"the teacher {path} has the sample_rate {own_rate} and the student {rate}; give one "
            "that was trained on the student's kind of audio"
        )
    if given and not own:
        raise ValueError(
            f"the teacher {path} was trained on audio that is not normalised, and the student's "
            "task normalises it, which cannot be undone; give a teacher that has normalize too"
        )
    if own and not given:
        model.register_forward_pre_hook(_normalize_clips, with_kwargs=True)


def _load(path: str, task: Any, data: str | None) -> Any:
    if not os.path.isfile(path):
        raise ValueError(f"--teacher-path must name a checkpoint file, got {path!r}")
    state = read_checkpoint(Path(path), {"data": data} if data else None)
    cfg = state["cfg"]
    keep_task_state_apart(task)
    try:
        teacher_task = tasks.setup_task(cfg.task)
    except Exception as error:  # the translation task raises nothing narrower
        raise ValueError(
            f"cannot read the teacher's dictionaries from {cfg.task.data} ({error}); "
            "give the folder that has them as --teacher-data"
        ) from None
    restore_task_state(teacher_task, state)
    if hasattr(task, "label_dictionary"):
        _check_classifier(teacher_task, task, state, path)
    _check_dictionaries(teacher_task, task, path)
    model = build_stored_model(teacher_task, cfg.model)
    _match_audio(model, teacher_task, task, path)
    known = model.keys if isinstance(model, FairseqMultiModel) else _language_pairs(task)
    if missing := [pair for pair in _language_pairs(task) if pair not in known]:
        raise ValueError(
            f"the teacher {path} translates {', '.join(known)}, but not "
            f"{', '.join(missing)}; give one that was trained on all the student's pairs"
        )
    # As fairseq does: some models build parts of themselves here.
    model.set_num_updates(state["optimizer_history"][-1]["num_updates"])
    model.load_state_dict(state["model"], model_cfg=cfg.model)
    return model.requires_grad_(False).eval()


class Teacher:
    """One or more frozen models, whose dictionaries and labels must be those of `task`.

    It is no `nn.Module`, so the optimiser, DDP and checkpoints never see its weights.

    Args:
        paths: a checkpoint, or an ensemble's, as a list or joined by colons.
        data: the folder of their dictionaries, if it has moved since they were trained.
    """

    def __init__(
        self, paths: str | os.PathLike | Sequence[str], task: Any, *, data: str | None = None
    ) -> None:
        if not paths:
            raise ValueError(f"--teacher-path must name a checkpoint file, got {paths!r}")
        if isinstance(paths, str | os.PathLike):
            paths = [str(paths)] if os.path.isfile(paths) else utils.split_paths(str(paths))
        self._task, self._models = task, [_load(str(path), task, data) for path in paths]

    def models(self, student: Any, sub_model: str = "") -> list[Any]:
        """On the student's device and in its dtype. `sub_model` is that of `self.step`."""
        like = next(weights(student))
        for model in self._models:
            own = next(model.parameters())
            if (own.device, own.dtype) != (like.device, like.dtype):
                model.to(like.device, like.dtype)
        models = [self._for_pair(model, sub_model) for model in self._models]
        _teachers.update(models)
        return models

    def _for_pair(self, model: Any, sub_model: str) -> Any:
        if not isinstance(model, FairseqMultiModel):
            return model
        pairs = [sub_model.removeprefix("models.")] if sub_model else _language_pairs(self._task)
        if len(pairs) > 1:
            raise ValueError(
                "the teacher has a model for each language pair, and nothing says which pair "
                "this batch is of; train both with the same --task"
            )
        return model.models[pairs[0]]

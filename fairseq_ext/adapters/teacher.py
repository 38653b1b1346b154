"""A frozen model from a checkpoint, which shares the student's dictionaries."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from fairseq import checkpoint_utils, tasks

from .heads import Head, HeadReader


def _check_dictionaries(teacher_task: Any, task: Any, path: str) -> None:
    for side in ("target", "source"):
        theirs, ours = (
            getattr(getattr(owner, f"{side}_dictionary"), "symbols", ())
            for owner in (teacher_task, task)
        )
        for index, pair in enumerate(zip_longest(theirs, ours)):
            if pair[0] != pair[1]:
                teacher, student = ("nothing" if word is None else repr(word) for word in pair)
                raise ValueError(
                    f"the teacher {path} has another {side} dictionary: at index {index} it has "
                    f"{teacher} and the student has {student}; preprocess the student's data with "
                    "the teacher's dictionaries (--srcdict, --tgtdict)"
                )


class Teacher:
    """Not an `nn.Module`, so that the optimiser, DDP and checkpoints never see its weights."""

    def __init__(self, path: str | None, data: str | None, task: Any) -> None:
        if not path or not os.path.isfile(path):
            raise ValueError(f"--teacher-path must name a checkpoint file, got {path!r}")
        state = checkpoint_utils.load_checkpoint_to_cpu(path, {"data": data} if data else None)
        cfg = state["cfg"]
        try:
            teacher_task = tasks.setup_task(cfg.task)
        except Exception as error:  # the translation task raises nothing narrower
            raise ValueError(
                f"cannot read the teacher's dictionaries from {cfg.task.data} ({error}); "
                "give the folder that has them as --teacher-data"
            ) from None
        _check_dictionaries(teacher_task, task, path)
        self.model = teacher_task.build_model(cfg.model)
        self.model.load_state_dict(state["model"], model_cfg=cfg.model)
        self.model.requires_grad_(False).eval()
        self._read_heads = HeadReader(task, "teacher")

    @torch.no_grad()
    def head(self, student: Any, sample: Mapping[str, Any], ignore_prefix_size: int) -> Head:
        like, own = next(student.parameters()), next(self.model.parameters())
        if (own.device, own.dtype) != (like.device, like.dtype):
            self.model.to(like.device, like.dtype)
        return self._read_heads(self.model, sample, ignore_prefix_size)[0]

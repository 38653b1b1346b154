"""The line in the log that says what became of each head."""

from __future__ import annotations

import contextlib
import logging
import os
from functools import partial
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

import fairseq
import torch

from ...compat.presets import PACKAGE
from ...functional import Deferral
from ..model import is_teacher, is_trained, uncompiled

# The name under which users have known these lines.
logger = logging.getLogger(f"{__package__}.finder")

NO_PROJECTION = "it has no F.linear or matmul onto a vocabulary"
_OURS, _FAIRSEQ, _TORCH = (
    os.path.join(folder, "") for folder in (PACKAGE, fairseq.__path__[0], torch.__path__[0])
)
_PYTHON = contextlib.__file__
# What lies beyond these has called the criterion.
_TASKS = (os.path.join(_OURS, "adapters", "model", "wrappers.py"), os.path.join(_FAIRSEQ, "tasks"))
# Where fairseq only passes a call on to torch.
_HELPERS = ("utils.py", "fairseq_decoder.py", "fairseq_model.py", "cross_entropy.py")


def _culprit(stack: list[tuple[str, int]]) -> str:
    """The innermost line of the user's own code under the criterion, or else of fairseq's."""
    inside = takewhile(lambda line: not line[0].startswith(_TASKS), stack)
    lines = [line for line in inside if not line[0].startswith((_OURS, _TORCH, _PYTHON))]

    def rank(line: tuple[str, int]) -> int:
        return line[0].startswith(_FAIRSEQ) * (1 + (os.path.basename(line[0]) in _HELPERS))

    return " at {}:{}".format(*min(lines, key=rank)) if lines else ""


class HeadReport:
    """Says once what became of a head, and once more if that changes."""

    def __init__(self) -> None:
        self._said: dict[tuple[str, str], set[bool]] = {}
        """Whether each head was said to be fused, not to be, or both."""
        self._names: WeakKeyDictionary[Any, tuple[str, str]] = WeakKeyDictionary()

    def _whose(self, model: Any) -> str:
        return "teacher" if is_teacher(model) or not is_trained(model) else "model"

    def _name(self, model: Any, head: Deferral | None, criterion: Any) -> tuple[str, str]:
        if head is None or head.site is None:
            return self._whose(model), ""
        module = head.site.module
        if module not in self._names:
            names = {part: name for name, part in uncompiled(model).named_modules()}
            whose = self._whose(model) if module in names else "criterion"
            if module not in names and criterion is not None:
                names = {part: name for name, part in criterion.named_modules()}
            self._names[module] = whose, names.get(module) or type(module).__name__
        whose, name = self._names[module]
        return whose, name if head.site.method == "forward" else f"{name}.{head.site.method}"

    def say(
        self, model: Any, obstacle: str | None, head: Deferral | None = None, criterion: Any = None
    ) -> None:
        """With no `obstacle`, the head is fused, unless its logits have been or are later built."""
        name = self._name(model, head, criterion)
        if head is not None and head.built_by:
            obstacle = obstacle or _cause(head)
        elif head is not None and not obstacle:
            head.on_build = partial(self._built_later, name)
        self._log(name, obstacle)

    def _built_later(self, name: tuple[str, str], head: Deferral) -> None:
        self._log(name, _cause(head))

    def _log(self, name: tuple[str, str], obstacle: str | None) -> None:
        said = self._said.setdefault(name, set())
        if (not obstacle) in said:
            return
        what = f"takes the logits path: {obstacle}" if obstacle else "is fused with the loss"
        if said:
            what += " this time"
        said.add(not obstacle)
        where = f" ({name[1]})" if name[1] else ""
        level = logging.WARNING if obstacle else logging.INFO
        logger.log(level, f"the {name[0]}'s head {what}{where}")


def _cause(head: Deferral) -> str:
    return f"{head.built_by}{_culprit(head.stack)} built its logits"

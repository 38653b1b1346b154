"""Which of a model's products are heads, and the line in the log that says what became of them."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from fairseq.data import Dictionary

from ...functional import Deferral, deferring
from ..model import is_teacher

logger = logging.getLogger(__name__)

NO_PROJECTION = "it has no F.linear or matmul onto a vocabulary"
Shape = tuple[int, ...]


def _dictionaries(value: Any) -> Iterator[Dictionary]:
    parts = value.values() if isinstance(value, Mapping) else value
    for part in parts if isinstance(value, Mapping | list | tuple) else [value]:
        if isinstance(part, Dictionary):
            yield part


@dataclass
class _Known:
    """Of one model, in training or in validation."""

    vocabularies: set[int]
    inner: set[int]
    """The widths that another layer takes in, and so are no head's."""
    fewest: int
    batches: int = 0
    paused: dict[Shape, tuple[float, int]] = field(default_factory=dict)
    """Until which batch a weight's products are not deferred, and for how many that was."""

    @classmethod
    def of(cls, task: Any, model: Any, fewest: int | None) -> _Known:
        values = [x for owner in (task, *model.modules()) for x in vars(owner).values()]
        with suppress(AttributeError, NotImplementedError):
            values.append(task.target_dictionary)
        sizes = {len(dictionary) for value in values for dictionary in _dictionaries(value)}
        inner = {getattr(module, "in_features", 0) for module in model.modules()}
        return cls(sizes, inner, fewest or min(sizes, default=0))

    def is_head(self, skipped: Collection[Shape], shape: Shape) -> bool:
        """A head may be padded, or have a dictionary that we cannot find."""
        if len(shape) != 2 or shape in skipped:
            return False
        is_wide = shape[0] >= self.fewest and shape[0] > shape[1] and shape[0] not in self.inner
        return is_wide or shape[0] in self.vocabularies


class HeadFinder:
    """Deferring a product is always right, so a wrong guess costs only a little time.

    Args:
        fewest: the classes of the smallest head that is not of a dictionary's size. By default,
            the smallest dictionary's.
    """

    def __init__(self, task: Any, fewest: int | None = None) -> None:
        self._task, self._fewest = task, fewest
        # A multilingual task hands the criterion a different model for each language pair.
        self._models: WeakKeyDictionary[Any, dict[bool, _Known]] = WeakKeyDictionary()
        self._said: set[str] = set()

    def _known(self, model: Any) -> _Known:
        modes = self._models.setdefault(model, {})
        if model.training not in modes:
            modes[model.training] = _Known.of(self._task, model, self._fewest)
        return modes[model.training]

    def deferring(self, model: Any) -> AbstractContextManager[list[Deferral]]:
        known = self._known(model)
        known.batches += 1
        skipped = tuple(shape for shape, (end, _) in known.paused.items() if known.batches <= end)
        return deferring(partial(known.is_head, skipped))

    def outcomes(self, model: Any, deferrals: list[Deferral]) -> list[str | None]:
        """For each head, what built its logits. Inner layers of a head's shape are left out."""
        known = self._known(model)
        sure = known.vocabularies - known.inner
        heads = [x for x in deferrals if x.shape[0] in sure or not x.built_by] or deferrals[-1:]
        for shape in {x.shape for x in deferrals}:
            if any(x.shape == shape and x.in_vain for x in heads):
                # Twice as long each time, since some criterions build only now and then.
                length = 2 * known.paused.get(shape, (0, 1))[1]
                known.paused[shape] = known.batches + length - 2, length
            elif any(x.shape == shape for x in heads):
                known.paused.pop(shape, None)
            elif shape[0] not in known.vocabularies:
                known.paused[shape] = math.inf, 0
        if not heads and not known.paused:
            return [NO_PROJECTION]
        return [x.built_by for x in heads]

    def report(self, model: Any, obstacle: str | None) -> None:
        whose = f"the {'teacher' if is_teacher(model) else 'model'}'s head"
        message = f"{whose} is fused: no logits matrix is built"
        message = f"{whose} takes the logits path: {obstacle}" if obstacle else message
        if message not in self._said:
            self._said.add(message)
            logger.log(logging.WARNING if obstacle else logging.INFO, message)

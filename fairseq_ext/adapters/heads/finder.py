"""Which of a model's products are heads, and where in the model they are made."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from fairseq.criterions import FairseqCriterion
from fairseq.data import Dictionary
from torch import nn

from ...functional import Deferral, Site, deferring

Shape = tuple[int, ...]
# Tasks may take turns, each with its own head. After a batch that met none, this many are searched.
_SEARCHES = 10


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
    sites: WeakKeyDictionary[nn.Module, set[str]] = field(default_factory=WeakKeyDictionary)
    searches: float = 1
    """In how many more batches the whole pass is watched."""
    has_missed: bool = False

    @classmethod
    def of(cls, task: Any, model: Any, fewest: int | None) -> _Known:
        values = [x for owner in (task, *model.modules()) for x in vars(owner).values()]
        with suppress(AttributeError, NotImplementedError):
            values.append(task.target_dictionary)
        sizes = {len(dictionary) for value in values for dictionary in _dictionaries(value)}
        inner = {getattr(module, "in_features", 0) for module in model.modules()}
        known = cls(sizes, inner, fewest or min(sizes, default=0))
        # The first batch may not reach them all.
        for module in model.modules():
            if isinstance(module, nn.Linear) and module.out_features in sizes - inner:
                known.sites[module] = {"forward"}
        return known

    def is_head(self, skipped: Collection[Shape], shape: Shape) -> bool:
        """A head may be padded, or have a dictionary that we cannot find."""
        if len(shape) != 2 or shape in skipped:
            return False
        is_wide = shape[0] >= self.fewest and shape[0] > shape[1] and shape[0] not in self.inner
        return is_wide or shape[0] in self.vocabularies

    def is_sure(self, skipped: Collection[Shape], shape: Shape) -> bool:
        """No inner layer has this shape."""
        is_known = self.is_head(skipped, shape) and shape[0] in self.vocabularies
        return is_known and shape[0] not in self.inner

    def learn_sites(self, heads: list[Deferral]) -> None:
        self.searches = max(0, self.searches - 1)
        for site in (head.site for head in heads):
            if site is None or (isinstance(site.module, FairseqCriterion) and site[1] == "forward"):
                self.searches = math.inf  # it is running before a batch could be watched there
            else:
                self.sites.setdefault(site.module, set()).add(site.method)
        if not (heads or self.has_missed or self.is_pausing):
            self.searches, self.has_missed = max(self.searches, _SEARCHES), True

    def learn_pauses(self, deferrals: list[Deferral], heads: list[Deferral]) -> None:
        for shape in {x.shape for x in deferrals}:
            if any(x.shape == shape and x.in_vain for x in heads):
                # Twice as long each time, since some criterions build only now and then.
                length = 2 * self.paused.get(shape, (0, 1))[1]
                self.paused[shape] = self.batches + length - 2, length
            elif any(x.shape == shape for x in heads):
                self.paused.pop(shape, None)
            elif shape[0] not in self.vocabularies:
                self.paused[shape] = math.inf, 0

    @property
    def is_pausing(self) -> bool:
        return any(length for _, length in self.paused.values())


class HeadFinder:
    """Deferring a product is always right, so a wrong guess costs only a little time.

    The first batch is watched whole. Later ones are watched from the methods that made its heads.

    Args:
        fewest: the classes of the smallest head that is not of a dictionary's size. By default,
            the smallest dictionary's.
    """

    def __init__(self, task: Any, fewest: int | None = None) -> None:
        self._task, self._fewest = task, fewest
        # A multilingual task hands the criterion a different model for each language pair.
        self._models: WeakKeyDictionary[Any, dict[bool, _Known]] = WeakKeyDictionary()

    def _known(self, model: Any) -> _Known:
        modes = self._models.setdefault(model, {})
        if model.training not in modes:
            modes[model.training] = _Known.of(self._task, model, self._fewest)
        return modes[model.training]

    def deferring(self, model: Any) -> AbstractContextManager[list[Deferral]]:
        known = self._known(model)
        known.batches += 1
        skipped = tuple(shape for shape, (end, _) in known.paused.items() if known.batches <= end)
        sites = [Site(module, name) for module, names in known.sites.items() for name in names]
        is_head, is_sure = (partial(x, skipped) for x in (known.is_head, known.is_sure))
        return deferring(is_head, None if known.searches else sites, is_sure)

    def is_pausing(self, model: Any) -> bool:
        """Whether a head may have been left alone, since its logits were built in vain."""
        return self._known(model).is_pausing

    def heads(self, model: Any, deferrals: list[Deferral]) -> list[Deferral]:
        """Those of a batch's `deferrals` that are no inner layers of a head's shape."""
        known = self._known(model)
        sure = known.vocabularies - known.inner
        heads = [x for x in deferrals if x.shape[0] in sure or not x.built_by]
        if not (heads or known.is_pausing):
            heads = deferrals[-1:]
        known.learn_pauses(deferrals, heads)
        known.learn_sites(heads)
        return heads

"""What a loss that is written in plain PyTorch is given: a few rows of logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor


def _made_once(make: Callable[[Any], Tensor]) -> Any:
    """`cached_property` takes a lock before Python 3.12, which `torch.compile` cannot follow."""
    name = make.__name__

    @wraps(make)
    def get(rows: Rows) -> Tensor:
        if name not in rows._made:
            rows._made[name] = make(rows)
        return rows._made[name]

    return property(get)


class Rows:
    """A few positions. All logits are in at least fp32, and are copies that may be changed.

    Attributes:
        inputs: those rows of the loss's own inputs.
    """

    def __init__(
        self,
        views: Sequence[Tensor],
        teachers: Sequence[Tensor],
        target: Tensor | None,
        inputs: Any = None,
    ) -> None:
        self._views, self._teachers, self._target, self.inputs = views, teachers, target, inputs
        self._dtype = torch.promote_types(views[0].dtype, torch.float32)
        self._made: dict[str, Tensor] = {}

    @_made_once
    def logits(self) -> Tensor:
        """`[n, V]`, of the first view."""
        return self._views[0].to(self._dtype, copy=True)

    @_made_once
    def second_logits(self) -> Tensor:
        """`[n, V]`, of the other view."""
        if len(self._views) < 2:
            raise ValueError("rows.second_logits needs a second view; give register_term views=2")
        return self._views[1].to(self._dtype, copy=True)

    @_made_once
    def teachers(self) -> Tensor:
        """`[teachers, n, V]`, the logits of each."""
        if not len(self._teachers):
            raise ValueError("these rows have no teacher; give register_term teacher=True")
        return torch.stack(list(self._teachers)).to(self._dtype)

    @_made_once
    def teacher_logits(self) -> Tensor:
        """`[n, V]`. For several teachers, the logarithm of their mean probability."""
        if len(self.teachers) == 1:
            return self.teachers[0]
        return self.teachers.log_softmax(-1).logsumexp(0) - math.log(len(self.teachers))

    @_made_once
    def target(self) -> Tensor:
        """`[n]`, and never the padding."""
        if self._target is None:
            raise ValueError("these rows have no target, as under CTC, whose frames have none")
        return self._target.clone()


RowFunction = Callable[[Rows], Tensor]


@dataclass(frozen=True)
class RowLoss:
    """A loss per position, which is differentiated by autograd within the pass over the tiles.

    Attributes:
        function: takes `Rows` and returns `[n]` losses. It is called on a few positions at a
            time, and perhaps twice, so each loss must depend on its own row alone. It may not draw
            random numbers, nor use another tensor that needs a gradient. All three are refused.
        inputs: a tensor, or a dict or tuple of them, whose shape starts with the target's.
    """

    function: RowFunction
    inputs: Any = None
    weight: float = 1.0

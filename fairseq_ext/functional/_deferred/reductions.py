"""A few values for each row of an expression, and their gradient.

That waits until a source's own is due. All the reductions that have arrived by then are
differentiated together, so a softmax that they share is made once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._engine import not_compiled, without_autocast
from .normalizer import Held
from .program import Formula, Part, Program, within
from .recipe import Source


@dataclass(eq=False)
class _Waiting:
    formula: Formula
    upstream: Tensor
    is_done: bool = False

    @not_compiled
    def differentiate(self, others: list[_Waiting], spare: Held | None = None) -> dict[int, Tensor]:
        """With those of `others` that have as many rows. Returns plain tensors' gradients.

        Only `others` still need the logits that `spare` keeps.
        """
        group = [x for x in others if not x.is_done and len(x.upstream) == len(self.upstream)]
        if not group:
            return {}
        program = Program([x.formula for x in group], len(self.upstream))
        sources = [x for n in program.wanted if isinstance(x := program.inputs[n][0], Source)]
        inboxes = {x: x.normalizer.held.inbox() for x in sources}
        totals: dict[Any, Any] = {
            x: y.gradient for x, y in inboxes.items() if y.gradient is not None
        }
        is_last = all(x.is_done or x in group for x in others)
        done = next((x for x in sources if is_last and x.normalizer.held is spare), None)
        with without_autocast(self.upstream.device):
            program.differentiate([x.upstream for x in group], totals, done)
        for source, inbox in inboxes.items():
            inbox.gradient = totals.pop(source)
        for x in group:
            x.is_done = True
        return totals


class _Reduction(torch.autograd.Function):
    """Ties `values` to what is wanted: a plain tensor, or a source by way of its normaliser."""

    @staticmethod
    def forward(ctx: Any, held: Held, values: Tensor, *_: Tensor) -> Tensor:
        ctx.held = held
        ctx.set_materialize_grads(False)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        ctx.held.check()
        waiting, program = _Waiting(ctx.held.formula, upstream), ctx.held.program
        plain = [n for n in program.wanted if isinstance(program.inputs[n][0], Tensor)]
        # A plain tensor's gradient cannot wait.
        totals = waiting.differentiate([waiting]) if plain else {}
        for x in {x for x, _ in program.inputs if isinstance(x, Source)}:
            if x.is_measured and x.normalizer.awaits_backward:
                x.normalizer.held.inbox().reductions.append(waiting)
        return None, None, *(totals[n] if n in plain else None for n in sorted(program.wanted))


def reduced(
    formula: Formula, count: int, hold: Callable[[Held], None], values: Tensor | None = None
) -> Tensor:
    """The formula's `values`, which may be known already, with their gradient."""
    program = Program([formula], count)
    if values is None:
        with torch.no_grad():
            (values,) = program.evaluate()
    if not (torch.is_grad_enabled() and program.wanted and values.is_floating_point()):
        return values
    wanted = [program.inputs[n][0] for n in sorted(program.wanted)]
    held = Held(formula=formula, program=program)
    hold(held)
    inputs = [x if isinstance(x, Tensor) else x.normalizer.log_sum for x in wanted]
    return _Reduction.apply(held, values, *inputs)


def _softmax_of_logits(formula: Formula) -> bool:
    is_softmax = formula.function in (torch.softmax, torch.log_softmax)
    return is_softmax and formula.args[0].source.is_linear


def can_pick(part: Part, count: int) -> bool:
    """Whether that many classes of each row can be had without the others."""
    if isinstance(source := part.source, Tensor):
        return True
    if source.formula is None or source.is_linear:
        return count <= source.most_picks
    is_local = source.formula.pointwise or _softmax_of_logits(source.formula)
    return is_local and all(can_pick(x, count) for x in source.formula.parts)


def picked(part: Part, outer: Tensor, classes: Tensor, normalized: bool = False) -> Tensor:
    """`[n, K]` classes of n rows. With `normalized`, the logits' log-softmax in at least fp32."""
    source, rows = part.source, None if part.rows is None else within(part.rows, outer)
    if isinstance(source, Tensor):
        column = classes if source.dim() and source.shape[1] > 1 else torch.zeros_like(classes)
        row = 0 if not isinstance(rows, Tensor) else rows[:, None]
        value = source[row, column] if source.dim() else source
    elif source.formula is None or source.is_linear:
        assert isinstance(rows, Tensor)
        value = source.pick(rows, classes, normalized)
    else:
        assert isinstance(rows, Tensor)
        formula = source.formula
        if formula.pointwise:
            args = [picked(x, rows, classes) if isinstance(x, Part) else x for x in formula.args]
            value = formula.function(*args, **formula.kwargs)
        else:
            value = picked(formula.args[0], rows, classes, normalized=True)
            value = value.exp() if formula.function is torch.softmax else value
    value = value if normalized else value.to(part.dtype)
    return value if part.tracked else value.detach()

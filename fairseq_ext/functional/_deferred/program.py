"""A row expression, and its evaluation a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._engine import Block, accumulation_dtype, block_spans, is_compiled, run_block

if TYPE_CHECKING:
    from .recipe import Source

Index = range | Tensor
_ARITHMETIC = {f"{x}{end}.Tensor" for x in ("add", "sub", "mul", "div") for end in ("", "_")}
_ARITHMETIC |= {"mul", "div"}


class Part(NamedTuple):
    """An operand: these rows of a source or of a matrix. With None, all rows share it."""

    source: Source | Tensor
    rows: Index | None
    dtype: torch.dtype
    tracked: bool = True
    """Whether a gradient passes."""
    formula: Formula | None = None
    """What is evaluated for the source's rows, if they are not projected."""


class Formula:
    """`function(*args, **kwargs)`, with `[rows, classes]` in the place of each `Part`.

    Args:
        pointwise: whether a class's value depends on that class alone.
        exact: whether a value that is rounded otherwise, as the compiler's are, may change much.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        pointwise: bool = False,
        exact: bool = False,
        **kwargs: Any,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.pointwise, self.exact = pointwise, exact
        self.parts = parts = [x for x in args if isinstance(x, Part)]
        self.size: int = 1 + sum(x.formula.size for x in parts if x.formula)
        self.needs_gradient: bool = any(x.tracked and x.source.requires_grad for x in parts)


class _Value(NamedTuple):
    step: int


def within(rows: Index, outer: Index) -> Index:
    """`rows[outer]`."""
    if isinstance(outer, range):
        return rows if len(outer) == len(rows) else rows[outer.start : outer.stop]
    if isinstance(rows, range):
        return outer + rows.start if rows.start else outer
    return rows[outer]


def take(matrix: Tensor, rows: Index | None) -> Tensor:
    if isinstance(rows, range):
        return matrix[rows.start : rows.stop]
    return matrix if rows is None else matrix.index_select(0, rows)


def _run(steps: Sequence[Any], outputs: Sequence[int], inputs: list[Tensor]) -> list[Tensor]:
    values: list[Any] = []
    for function, args, kwargs in steps:
        given = [values[x.step] if isinstance(x, _Value) else x for x in args]
        values.append(inputs[args[0]] if function is None else function(*given, **kwargs))
    return [
        x for n in outputs for x in (values[n] if isinstance(values[n], tuple) else [values[n]])
    ]


def _spans(kind: Any, views: int, count: int, like: Tensor) -> list[slice]:
    """On a GPU blocks only bound the temporaries, which a compiled function does without."""
    if is_compiled(kind, like.device) and not like.is_cpu:
        return [slice(0, count)]
    return block_spans(views, count, like.shape[-1], like.device)


class Program:
    """Formulas of `count` rows as one list of steps, in which what they share is made once."""

    def __init__(self, formulas: Sequence[Formula], count: int, exact: bool = False) -> None:
        self.count, self.exact = count, exact
        self.inputs: list[tuple[Any, Index | None]] = []
        self.wanted: set[int] = set()
        """The inputs that a gradient reaches."""
        self._steps: list[Any] = []
        self._known: dict[Any, Any] = {}
        self._outputs = [self._formula(x, range(count), True).step for x in formulas]

    def _step(self, function: Any, *args: Any, **kwargs: Any) -> _Value:
        # By their text, since 1 equals 1.0, which gives another dtype.
        if (key := (function, repr((args, kwargs)))) not in self._known:
            self._known[key] = _Value(len(self._steps))
            self._steps.append((function, args, kwargs))
        return self._known[key]

    def _input(self, key: Any, source: Source | Tensor, rows: Index | None) -> _Value:
        if key not in self._known:
            self._known[key] = len(self.inputs)
            self.inputs.append((source, rows))
        return self._step(None, self._known[key])

    def _formula(self, formula: Formula, rows: Index, tracked: bool) -> _Value:
        self.exact |= formula.exact
        args: list[Any] = [
            self._part(x, rows, tracked) if isinstance(x, Part) else x for x in formula.args
        ]
        # As an input, a number that follows a schedule or the batch's size is compiled for once.
        if formula.function.__name__ in _ARITHMETIC and type(args[1]) in (int, float):
            x = formula.args[0]
            if isinstance(x, Part) and x.dtype.is_floating_point and x.rows is not None:
                number = torch.tensor(args[1], dtype=torch.float64, device="cpu")
                args[1] = self._input(repr(args[1]), number, None)
        return self._step(formula.function, *args, **formula.kwargs)

    def _part(self, part: Part, outer: Index, tracked: bool) -> _Value:
        rows = None if part.rows is None else within(part.rows, outer)
        tracked = tracked and part.tracked
        if (formula := part.formula) and rows is not None:
            value = self._formula(formula, rows, tracked)
        else:
            key = id(part.source), rows if isinstance(rows, range) else id(rows)
            value = self._input(key, part.source, rows)
            if tracked and part.source.requires_grad:
                self.wanted.add(self._known[key])
            linear = None if isinstance(part.source, Tensor) else part.source.linear
            if linear and (rest := linear.rest_of_bias) is not None:
                given = self._part(Part(rest[None], None, part.dtype), outer, False)
                value = self._step(torch.add, value, given)
        value = self._step(_cast, value, part.dtype)
        if not part.tracked and part.source.requires_grad:
            value = self._step(torch.detach, value)
        return value

    def _blocks(
        self, matrices: Sequence[Tensor], upstream: Sequence[Tensor] = ()
    ) -> Iterator[tuple[range, Any]]:
        logits = tuple(n for n, (x, _) in enumerate(self.inputs) if not isinstance(x, Tensor))
        wanted = tuple(sorted(self.wanted)) if upstream else ()
        function, like = partial(_run, self._steps, self._outputs), matrices[logits[0]]
        steps = tuple(
            (f, *(x for x in args if isinstance(x, _Value))) for f, args, _ in self._steps
        )
        kind = None if self.exact else (steps, tuple(self._outputs))
        for span in _spans(kind, len(logits), self.count, like):
            own = range(span.start, span.stop)
            inputs = [
                take(matrix, None if rows is None else within(rows, own))
                for matrix, (_, rows) in zip(matrices, self.inputs, strict=True)
            ]
            block = Block(function, inputs, logits, wanted, [x[span] for x in upstream])
            yield own, run_block(block, kind)

    def _matrices(self) -> list[Tensor]:
        return [x if isinstance(x, Tensor) else x.logits() for x, _ in self.inputs]

    def evaluate(self, matrices: Sequence[Tensor] = ()) -> list[Tensor]:
        results: list[Tensor] = []
        for rows, (values, _) in self._blocks(matrices or self._matrices()):
            results = results or [x.new_empty((self.count, *x.shape[1:])) for x in values]
            for result, value in zip(results, values, strict=True):
                take(result, rows).copy_(value)
        return results

    def evaluate_afresh(self) -> Tensor:
        """It projects only the rows that it needs, and keeps no logits. It is then used up."""
        matrices = [x if isinstance(x, Tensor) else x.values(rows) for x, rows in self.inputs]
        own = range(self.count)
        self.inputs = [(x, rows if isinstance(x, Tensor) else own) for x, rows in self.inputs]
        self.exact = True
        return self.evaluate(matrices)[0]

    def differentiate(
        self, upstream: Sequence[Tensor], totals: dict[Any, Tensor], spare: Source | None
    ) -> None:
        """Add each gradient to its total: a source's under itself, and a tensor's by its place.

        The logits of `spare` are needed no more, and may become its total.
        """
        matrices, uses = self._matrices(), [rows for x, rows in self.inputs if x is spare]
        is_read_once = len(uses) == 1 and isinstance(uses[0], range)
        if not (spare and is_read_once and spare.count == self.count) or spare in totals:
            spare = None
        for own, (_, gradients) in self._blocks(matrices, upstream):
            for n, gradient in zip(sorted(self.wanted), gradients, strict=True):
                (source, rows), matrix = self.inputs[n], matrices[n]
                rows = None if rows is None else within(rows, own)
                key, dtype = source, matrix.dtype
                if isinstance(source, Tensor):
                    key, dtype = n, accumulation_dtype(dtype)
                is_all = isinstance(rows, range) and len(rows) == len(matrix)
                if key not in totals and is_all and _has_own_memory(gradient, gradients):
                    totals[key] = gradient
                    continue
                if source is spare:
                    take(totals.setdefault(key, matrix), rows).copy_(gradient)
                    continue
                if key not in totals:
                    totals[key] = matrix.new_zeros(matrix.shape, dtype=dtype)
                if isinstance(rows, Tensor):
                    totals[key].index_add_(0, rows, gradient.to(totals[key].dtype))
                else:
                    take(totals[key], rows).add_(gradient)


def _has_own_memory(x: Tensor, among: list[Tensor]) -> bool:
    """The gradient of a sum is one number for each row, and two terms may share theirs."""
    return x.is_contiguous() and sum(y.untyped_storage() is x.untyped_storage() for y in among) == 1


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)

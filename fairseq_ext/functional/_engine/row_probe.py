"""Finding out, before any tile, whether a function's loss for one row depends on other rows."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS, _MOST_ROWS, _MOST_LOGITS = 15, 127, 2**22
# A trial waits for the device, and a lambda in a training loop is a new function at each step.
_MOST_TRIALS = 16
_trials: Counter[Any] = Counter()
_passed: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_DEFAULT_DIM = {"topk": -1, "kthvalue": -1, "sort": -1, "argsort": -1, "msort": 0}


class _RanksRows(TorchFunctionMode):
    """The k hardest rows are all the rows of a trial that has fewer, so no number would show it."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.found = rows, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _DEFAULT_DIM and args and args[0].is_floating_point() and args[0].dim():
            later = args[2:] if name in ("topk", "kthvalue") else args[1:]
            dim = kwargs.get("dim", later[0] if later else _DEFAULT_DIM[name])
            self.found |= args[0].shape[dim] == self._rows
        return func(*args, **kwargs)


def origin_of(function: Any) -> Any:
    function = inspect.unwrap(function)
    function = origin_of(function.func) if isinstance(function, partial) else function
    return getattr(function, "__code__", type(function))


def rows_to_try(function: Any, rows: int, classes: int) -> int:
    """0 if it has passed on as many."""
    count = max(_FEWEST_ROWS, min(rows, _MOST_ROWS, _MOST_LOGITS // classes))
    with suppress(TypeError):  # it may allow no weak reference
        if count <= _passed.get(function, 0):
            return 0
    return count if _trials[origin_of(function)] < _MOST_TRIALS else 0


def note_passed(function: Any, count: int) -> None:
    _trials[origin_of(function)] += 1
    with suppress(TypeError):
        _passed[function] = count


def differ(one: Tensor, two: Tensor, tolerance: float) -> bool:
    one, two = one.double(), two.double()
    scale = float(one.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(one, two, tolerance, tolerance * scale, equal_nan=True)


def compares_rows(
    losses: Callable[[Tensor, Tensor], Tensor], count: int, shape: tuple[int, int], classes: Tensor
) -> bool:
    """`losses(logits, rows)` is for `[views, n, V]` logits, which stand at the positions `rows`.

    `shape` is `(views, V)`, and `classes` has each position's target.
    """
    random, device = torch.Generator().manual_seed(0), classes.device
    draw = partial(torch.randn, generator=random, dtype=torch.float32, device="cpu")
    rows = torch.arange(count, device=device) % len(classes)
    # From sure and right to sure and wrong, since a loss may be 0 for all of one kind.
    logits = (draw(shape[0], count, shape[1]) * draw(count, 1).exp()).to(device)
    logits[:, torch.arange(count, device=device), classes[rows]] += 10 * draw(count).to(device)

    # At two sizes, since a function may also rank as many classes as there are rows.
    watches, results = [_RanksRows(count), _RanksRows(count - 1)], []
    failure = None
    for watch, n in zip(watches, (count, count - 1), strict=True):
        try:
            with watch:
                results.append(losses(logits[:, :n], rows[:n]))
        except (RuntimeError, IndexError) as error:
            failure = error
    if all(watch.found for watch in watches):
        return True
    if failure is not None:
        raise failure

    # With the shapes unchanged, a row's arithmetic is too, so the least difference counts.
    # A loss may ask if a neighbour's target is lower, or is the end of a sentence.
    kinds = ((0, classes.argmin()[None]), (30, rows[:1]), (-30, classes.argmax()[None]))
    for (lead, place), third in product(kinds, range(3)):
        # The others are unsure, right or wrong, which moves any threshold that they share.
        others, places = logits.flip(1, 2) / 10, place.repeat(count)
        others[:, :, classes[place]] += lead
        kept = slice(third, None, 3)
        others[:, kept], places[kept] = logits[:, kept], rows[kept]
        if differ(results[0][kept], losses(others, places)[kept], 1e-5):
            return True
    # Targets seldom repeat, so each of a few rows is tried among others that all have its own.
    for row in (*range(0, count - 1, count // 4), count - 1):
        if differ(results[0][row], losses(logits, rows[row].repeat(count))[row], 1e-5):
            return True
    # A loss may also depend on how many rows there are, or on its place among them.
    last = losses(logits[:, -2:], rows[-2:])
    return differ(results[0], torch.cat([results[0][:-2], last]), 2e-2)

"""Stock's label-smoothed `compute_loss` on deferred logits, in three matrix products for four."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from fairseq.criterions import label_smoothed_cross_entropy as stock

from ..compat.older import smooths_over_all
from ..functional import patch, smoothed_nll_loss
from ._known_stock import _is_known


@cache
def _lean(function: Any) -> Any:
    if getattr(function, "__module__", "") != stock.__name__ or not _is_known(function):
        return function
    return partial(smoothed_nll_loss, function, "all" if smooths_over_all() else "others")


@contextmanager
def three_products() -> Iterator[None]:
    undo = patch(stock, "label_smoothed_nll_loss", _lean)
    try:
        yield
    finally:
        undo()

"""Choosing which positions to learn from."""

from __future__ import annotations

from torch import Tensor

from ._engine import check_range


def drop_worst(losses: Tensor, ratio: float) -> Tensor:
    """Keep the `int(n * (1 - ratio))` smallest of the n `losses` (Wang et al., 2022, BEiT-3).

    Take padding out first: its zeros would be kept. The result is flat, in the original order, and
    may be empty.

    >>> import torch
    >>> drop_worst(torch.tensor([3.0, 9.0, 1.0, 2.0]), 0.25)
    tensor([3., 1., 2.])
    """
    check_range("ratio", ratio, 0, 1, open_high=True)
    flat = losses.flatten()
    # A stable sort breaks ties the same way on every device.
    smallest = flat.detach().sort(stable=True).indices[: int(len(flat) * (1 - ratio))]
    return flat[smallest.sort().values]

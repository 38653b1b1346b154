"""Cosines with many candidates as a product of normalised rows, in at least fp32.

Each function also says which candidates equal the positive, and none waits for the device.
"""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ._engine import accumulation_dtype, without_autocast
from ._host import to_device

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _unit(rows: Tensor) -> Tensor:
    # With the floor of torch.cosine_similarity.
    return F.normalize(rows.to(accumulation_dtype(rows.dtype)), dim=-1, eps=1e-8)


@cache
def _multipliers(width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (width,), generator=generator, device="cpu") | 1


def _digests(rows: Tensor) -> Tensor:
    """64 bits that equal rows share. Comparing the rows would take a tensor of all pairs × D."""
    # Adding 0 turns -0 into 0.
    bits = (rows.detach() + 0).view(_INTEGERS[rows.element_size()])
    return (bits * to_device(_multipliers(rows.shape[-1]), rows.device)).sum(-1)


def paired_cosines(queries: Tensor, candidates: Tensor) -> Tensor:
    """Of `[..., D]` with `[..., D]`, which broadcast."""
    return (_unit(queries) * _unit(candidates)).sum(-1)


def all_cosines(queries: Tensor, candidates: Tensor) -> Tensor:
    """Of `[..., N, D]` with `[..., M, D]`, as `[..., N, M]`."""
    with without_autocast(queries.device):
        return _unit(queries) @ _unit(candidates).mT


def equal_rows(positives: Tensor, candidates: Tensor, index: Tensor | None = None) -> Tensor:
    """Whether each of `[..., D]` equals each of `[M, D]`, or those in `index`, `[..., K]`."""
    theirs = _digests(candidates)
    return _digests(positives)[..., None] == (theirs if index is None else theirs[index])

"""Other people's fused cross-entropies, each with the settings that are fair to it."""

from __future__ import annotations

import importlib.util
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import contenders
from benchmarks.contenders import SMOOTHING, Loss


def _liger(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    # By default it adds the weight's gradient up in half precision.
    loss = LigerFusedLinearCrossEntropyLoss(
        label_smoothing=SMOOTHING, reduction="sum", accum_dtype=torch.float32
    )
    return loss(weight, hidden, target)


def _cut_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, target, reduction="sum")


def _quack(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(hidden, weight, target, reduction="sum")


def installed_peers() -> tuple[dict[str, Loss], list[str]]:
    """Those that are here, and the names of those that are not."""
    chunked = contenders.torch_linear_cross_entropy
    tall = partial(chunked, batch_chunk_size=2048, chunking_method=None)
    compiled = torch.compile(contenders.torch_cross_entropy, dynamic=False)
    in_torch, find = hasattr(F, "linear_cross_entropy"), importlib.util.find_spec
    peers: dict[str, tuple[Loss, object]] = {
        "torch.compile": (compiled, True),
        "F.linear_cross_entropy, no smoothing": (chunked, in_torch),
        "F.linear_cross_entropy, no smoothing, chunks of 2048": (tall, in_torch),
        "Liger-Kernel": (_liger, find("liger_kernel")),
        "Cut Cross-Entropy, no smoothing": (_cut_cross_entropy, find("cut_cross_entropy")),
        "Quack, no smoothing": (_quack, find("quack")),
    }
    here = {name: loss for name, (loss, found) in peers.items() if found}
    return here, [name for name in peers if name not in here]

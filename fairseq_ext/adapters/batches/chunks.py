"""Gradient caching (Gao et al., 2021): encoding a batch with one chunk's activations at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..model import has_checkpointed_layers
from .layout import BatchLayout


def encode_in_chunks(
    model: Any, net_input: Mapping[str, Any], sentences: int, chunk_size: int, layout: BatchLayout
) -> list[Any]:
    """The model's output for each chunk.

    Only the outputs are kept. The backward pass runs each chunk again, with the same dropout. This
    kind of checkpoint gives a parameter its gradient once, which torch's DDP requires. A batch
    whose layout is in doubt goes through whole.
    """
    if has_checkpointed_layers(model):
        raise ValueError(
            "--gradient-cache-size already recomputes activations; leave out "
            "--checkpoint-activations"
        )

    if not layout.is_known(net_input, sentences):
        return [model(**net_input)]

    def encode(chosen: Tensor, _on_device: Tensor) -> Any:
        return model(**layout.select(net_input, sentences, chosen))

    # `checkpoint` replays the generators of the devices that its arguments are on.
    on_device = torch.empty(0, device=next(model.parameters()).device)
    return [
        checkpoint(encode, chosen, on_device, use_reentrant=False)
        for chosen in torch.arange(sentences).split(chunk_size)
    ]

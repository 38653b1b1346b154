"""A batch with other targets, several to a source, for which the encoder runs once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...functional import to_device
from ..batches import BatchLayout
from ..model import replaced
from .targets import start_tokens


@contextmanager
def with_targets(
    model: Any, sample: Mapping[str, Any], targets: Tensor, pad: int, layout: BatchLayout
) -> Iterator[dict[str, Any]]:
    """Gives a batch for `model`, with a row for each of `targets` that is not all padding."""
    sentences, device = len(sample["target"]), sample["target"].device
    if targets.dim() != 3 or len(targets) != sentences:
        raise ValueError(
            f"targets must have the shape [{sentences}, candidates, length], "
            f"got {list(targets.shape)}"
        )
    targets = to_device(targets, device)
    source, place = (targets != pad).any(-1).nonzero().unbind(1)
    target = targets[source, place]
    target = target.gather(1, (target == pad).byte().sort(stable=True).indices)
    given = torch.cat([start_tokens(sample, pad)[source, None], target[:, :-1]], dim=1)
    net_input = layout.select(sample["net_input"], sentences, source)
    net_input["prev_output_tokens"] = given.masked_fill(target == pad, pad)
    encoder = model.encoder
    encoded = encoder.reorder_encoder_out(encoder.forward_torchscript(sample["net_input"]), source)
    with replaced(encoder, forward=lambda *_, **__: encoded):
        yield {"net_input": net_input, "target": target, "ntokens": int((target != pad).sum())}

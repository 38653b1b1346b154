"""What mixed-precision training keeps between updates, and fairseq leaves out of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")
_TOO_FAR = -(2**15)
# So that the temporaries of a model's one flat tensor stay small.
_CHUNK = 2**22


def _chunks(optimizer: Any) -> Iterator[Tensor]:
    """Of the optimiser's fp32 copy of the weights. One that is not kept is on the meta device."""
    copies = getattr(optimizer, "fp32_params", ())
    for copy in copies.values() if isinstance(copies, Mapping) else copies:
        yield from copy.data.view(-1).split(_CHUNK) if copy.is_contiguous() else [copy.data]


def _encode(exact: Tensor, half: torch.dtype) -> tuple[Tensor, Tensor]:
    """How many fp32 steps each weight is from its half, and the few that 16 bits cannot reach."""
    exact = torch.zeros_like(exact, device="cpu").flatten() if exact.is_meta else exact.flatten()
    steps = exact.view(torch.int32) - exact.to(half).float().view(torch.int32)
    far = steps.abs() >= -_TOO_FAR
    # As bytes, since fairseq broadcasts a checkpoint's tensors and no back end takes int16.
    return steps.masked_fill_(far, _TOO_FAR).short().view(torch.uint8).cpu(), exact[far].cpu()


def _decode(rounded: Tensor, steps: Tensor, far: Tensor, half: torch.dtype) -> None:
    steps = steps.to(rounded.device).view(torch.int16).view(rounded.shape)
    exact = (rounded.view(torch.int32) + steps).view(torch.float32)
    exact[steps == _TOO_FAR] = far.to(rounded.device)
    # A weight that was edited in the checkpoint stays as it is.
    rounded.copy_(exact.where(exact.to(half) == rounded, rounded))


def _half(optimizer: Any) -> torch.dtype:
    return optimizer.fp16_params[0].dtype


def precision_state(trainer: Any) -> dict[str, Any]:
    """Empty in fp32."""
    optimizer, state = trainer.optimizer, dict[str, Any]()
    scaler = getattr(optimizer, "scaler", None)
    if hasattr(scaler, "loss_scale"):
        state["scaler"] = {name: getattr(scaler, name) for name in ("loss_scale", *_COUNTERS)}
    elif scaler is not None and scaler.is_enabled():
        state.update(amp=scaler.state_dict(), amp_retries=trainer._amp_retries)
    if hasattr(optimizer, "fp32_params"):
        state["remainders"] = [_encode(chunk, _half(optimizer)) for chunk in _chunks(optimizer)]
    return state


def restore_precision(trainer: Any, state: Mapping[str, Any]) -> None:
    """As much of it as suits today's flags. The optimiser has just been built from the halves."""
    optimizer = trainer.optimizer
    scaler = getattr(optimizer, "scaler", None)
    if hasattr(scaler, "loss_scale"):
        vars(scaler).update(state.get("scaler", {}))
    elif scaler is not None and "amp" in state:
        scaler.load_state_dict({**state["amp"], "growth_interval": scaler.get_growth_interval()})
        trainer._amp_retries = state["amp_retries"]
    _restore_weights(optimizer, state.get("remainders", ()))


def _restore_weights(optimizer: Any, remainders: Sequence[Any]) -> None:
    """Another optimiser may have cut the same weights into other chunks."""
    chunks = list(_chunks(optimizer))
    sizes = [2 * chunk.numel() for chunk in chunks]
    if not remainders or sum(sizes) != sum(len(steps) for steps, _ in remainders):
        return
    steps, far = (torch.cat([x.cpu() for x in part]) for part in zip(*remainders, strict=True))
    for chunk, own in zip(chunks, steps.split(sizes), strict=True):
        count = int((own.view(torch.int16) == _TOO_FAR).sum())
        if not chunk.is_meta:
            _decode(chunk, own, far[:count], _half(optimizer))
        far = far[count:]

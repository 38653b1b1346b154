"""Two views of each sentence, the second with noise if asked.

They come from one pass over a doubled batch, because two passes fail under torch's DDP with
--checkpoint-activations. A sentence's views sit side by side, which keeps a batch sorted by length,
as the LSTM encoder requires. Two passes are made on request, and if a batch's layout is in doubt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...functional import not_compiled
from ..model import SharedMasks, communicates, uncompiled
from .layout import BatchLayout

NoiseFunction = Callable[[Tensor], Tensor]
"""What to add to a tensor. It must give the same again, since a pass may be repeated."""

Inputs = Callable[[], AbstractContextManager[Mapping[str, Any]]]
"""Gives the model's arguments for the length of one pass."""


def two_views(
    model: Any,
    net_input: Mapping[str, Any],
    sentences: int,
    layout: BatchLayout,
    noise: NoiseFunction | None,
    *,
    detach: bool = False,
    separate: bool = False,
    same_masks: bool = False,
) -> list[Inputs]:
    """The inputs of one doubled pass, or of two passes. `detach` cuts the noised embeddings off."""

    masks = SharedMasks(model) if same_masks and _audio_key(net_input) else None

    @contextmanager
    def inputs(batch: Mapping[str, Any], views: tuple[int, ...]) -> Iterator[Mapping[str, Any]]:
        with masks.for_views(views) if masks else nullcontext():
            if noise is None or views == (0,):
                yield batch
            else:
                with _noised(model, batch, sentences, len(views), noise, detach) as noised:
                    yield noised

    if not separate and layout.is_known(net_input, sentences):
        doubled = layout.select(net_input, sentences, torch.arange(2 * sentences) // 2)
        return [partial(inputs, doubled, (0, 1))]
    if not separate and communicates(model):
        raise RuntimeError(
            "the batch has as many sentences as positions, so it is unclear which entries of "
            "net_input have a row per sentence. This rank alone would run the model twice, which "
            "a model that communicates, as a sharded one does, cannot do. Choose another batch size"
        )
    return [partial(inputs, net_input, (view,)) for view in (0, 1)]


def split_views(results: list[Tensor]) -> tuple[Tensor, ...]:
    """From the batch-first result of each pass of `two_views` to that of each view."""
    return tuple(results) if len(results) == 2 else results[0].unflatten(0, (-1, 2)).unbind(1)


def _change_last_copy(values: Tensor, copies: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    *clean, last = values.unflatten(0, (-1, copies)).unbind(1)
    return torch.stack([*clean, change(last)], dim=1).flatten(0, 1)


def _input_side(model: Any) -> nn.Module:
    """The module that looks the input tokens up: the encoder, or a language model's decoder."""
    side = getattr(model, "encoder", None)
    side = getattr(model, "decoder", None) if side is None else side
    for module in () if side is None else uncompiled(side).modules():
        if isinstance(getattr(module, "embed_tokens", None), nn.Module):
            return module
    raise ValueError(
        "R3F adds noise to floating-point input or to the input token embeddings, but "
        f"{type(model).__name__} has no embed_tokens in its encoder (or, with no encoder, its "
        "decoder)"
    )


def _audio_key(net_input: Mapping[str, Any]) -> str | None:
    values = {key: net_input.get(key) for key in ("src_tokens", "source")}
    return next(
        (k for k, x in values.items() if isinstance(x, Tensor) and x.is_floating_point()), None
    )


def _noised_frames(
    net_input: Mapping[str, Any], key: str, copies: int, noise: NoiseFunction
) -> Mapping[str, Any]:
    frames = net_input[key]
    padding, lengths = net_input.get("padding_mask"), net_input.get("src_lengths")
    if padding is None and lengths is not None:
        padding = torch.arange(frames.shape[1], device=frames.device) >= lengths[:, None]
    noised = _change_last_copy(frames, copies, lambda view: view + noise(view))
    if padding is not None:
        noised = frames.where(padding[(..., *[None] * (frames.dim() - 2))], noised)
    return {**net_input, key: noised}


@contextmanager
def _noised(
    model: Any,
    net_input: Mapping[str, Any],
    sentences: int,
    copies: int,
    noise: NoiseFunction,
    detach: bool,
) -> Iterator[Mapping[str, Any]]:
    """Add noise to the last of each sentence's `copies`: to its audio, or its token embeddings."""
    if key := _audio_key(net_input):
        yield _noised_frames(net_input, key, copies, noise)
        return
    side: Any = _input_side(model)
    active = side is uncompiled(getattr(model, "decoder", None))
    lookups = 0

    def switch(on: bool) -> None:
        nonlocal active
        active = on

    def perturb(_module: nn.Module, _tokens: Any, embeddings: Tensor) -> Tensor | None:
        nonlocal lookups
        if not active:
            return None
        if len(embeddings) != copies * sentences:
            raise ValueError(
                f"R3F needs batch-first token embeddings with {copies * sentences} rows, "
                f"got shape {tuple(embeddings.shape)}"
            )
        lookups += 1
        return _change_last_copy(
            embeddings, copies, lambda view: (view.detach() if detach else view) + noise(view)
        )

    with ExitStack() as hooks:
        # With shared embeddings the decoder calls the same module, and must get no noise.
        hooks.enter_context(side.register_forward_pre_hook(lambda *_: switch(True)))
        hooks.enter_context(side.register_forward_hook(lambda *_: switch(False)))
        hooks.enter_context(side.embed_tokens.register_forward_hook(not_compiled(perturb)))
        yield net_input
    if not lookups:
        raise ValueError(
            f"R3F could add no noise: {type(side).__name__} never called its embed_tokens"
        )

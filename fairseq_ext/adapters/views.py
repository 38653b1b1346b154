"""Two views of each sentence from one pass over a doubled batch.

Two separate passes fail under torch's DDP with --checkpoint-activations. Twins sit side by side,
which keeps a batch sorted by length, as the LSTM encoder requires.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import Head


def select_sentences(value: Any, sentences: int, chosen: Tensor) -> Any:
    """Index everything in `value` that has one entry per sentence. `value` is unchanged."""
    if isinstance(value, Tensor):
        per_sentence = value.dim() and len(value) == sentences
        return value[chosen.to(value.device, non_blocking=True)] if per_sentence else value
    if isinstance(value, Mapping):
        return {key: select_sentences(item, sentences, chosen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) == sentences and not any(isinstance(item, Tensor) for item in value):
            return [value[index] for index in chosen.tolist()]
        return [select_sentences(item, sentences, chosen) for item in value]
    return value


def doubled(net_input: Mapping[str, Any], sentences: int) -> Mapping[str, Any]:
    return select_sentences(net_input, sentences, torch.arange(2 * sentences) // 2)


def split_twins(head: Head) -> Head:
    (both,) = head.views
    return Head(both.unflatten(0, (-1, 2)).unbind(1), head.weight, head.bias)


def _input_side(model: Any) -> nn.Module:
    """The module that looks the input tokens up: the encoder, or a language model's decoder."""
    side = getattr(model, "encoder", None)
    side = getattr(model, "decoder", None) if side is None else side
    for module in () if side is None else side.modules():
        if isinstance(getattr(module, "embed_tokens", None), nn.Module):
            return module
    raise ValueError(
        f"R3F adds noise to the input token embeddings, but {type(model).__name__} has no "
        "embed_tokens in its encoder (or, with no encoder, its decoder)"
    )


@contextmanager
def noised_twins(
    model: Any, sentences: int, noise: Callable[[Tensor], Tensor], *, detach: bool = False
) -> Iterator[None]:
    """Add `noise(embeddings)` to the input token embeddings of every second row."""
    side: Any = _input_side(model)
    active = side is getattr(model, "decoder", None)
    lookups = 0

    def switch(on: bool) -> None:
        nonlocal active
        active = on

    def perturb(_module: nn.Module, _tokens: Any, embeddings: Tensor) -> Tensor | None:
        nonlocal lookups
        if not active:
            return None
        if len(embeddings) != 2 * sentences:
            raise ValueError(
                f"R3F needs batch-first token embeddings with {2 * sentences} rows, "
                f"got shape {tuple(embeddings.shape)}"
            )
        lookups += 1
        clean, twin = embeddings.unflatten(0, (-1, 2)).unbind(1)
        twin = (twin.detach() if detach else twin) + noise(twin)
        return torch.stack([clean, twin], dim=1).flatten(0, 1)

    with ExitStack() as hooks:
        # With shared embeddings the decoder calls the same module, and must get no noise.
        hooks.enter_context(side.register_forward_pre_hook(lambda *_: switch(True)))
        hooks.enter_context(side.register_forward_hook(lambda *_: switch(False)))
        hooks.enter_context(side.embed_tokens.register_forward_hook(perturb))
        yield
    if not lookups:
        raise ValueError(
            f"R3F could add no noise: {type(side).__name__} never called its embed_tokens"
        )

"""Reaching into the encoder of a speech model: its layers and padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from fairseq.models.wav2vec.wav2vec2 import TransformerEncoder
from torch import Tensor

from ...compat.older import features_of
from .wrappers import replaced, uncompiled


def _encoder(model: Any) -> tuple[Any, Sequence[Any]]:
    """That of speech to text, or else one of the kind of wav2vec 2.0's, and its layers."""
    if hasattr(encoder := uncompiled(getattr(model, "encoder", None)), "transformer_layers"):
        return encoder, encoder.transformer_layers
    encoders = [module for module in model.modules() if isinstance(module, TransformerEncoder)]
    if len(encoders) != 1:
        raise ValueError(
            "inter_ctc needs one encoder of the kind of wav2vec 2.0's or s2t_transformer's, and "
            f"{type(model).__name__} has {len(encoders)}"
        )
    return encoders[0], encoders[0].layers


def count_layers(model: Any) -> int:
    """Of a speech model's encoder."""
    return len(_encoder(model)[1])


@contextmanager
def reading_layers(model: Any, numbers: Sequence[int]) -> Iterator[list[Tensor]]:
    """Gives a list that a pass fills with these layers' outputs after the final norm, `[T, B, D]`.

    Layers count from 1. One that LayerDrop skips hands its input on.
    """
    encoder, layers = _encoder(model)
    if max(numbers) >= len(layers):
        raise ValueError(
            f"--inter-ctc-layers must be below the model's last layer, {len(layers)}, got "
            f"{max(numbers)}"
        )
    states: list[Tensor] = []
    inputs: dict[int, Tensor] = {}
    extract_features: Any = getattr(encoder, "extract_features", None)

    def note_input(place: int, _layer: Any, args: tuple[Tensor, ...]) -> None:
        inputs[place] = args[0]

    # In here the grad mode is the model's, so a frozen encoder's norm stays frozen.
    def extract_and_read(*args: Any, **kwargs: Any) -> Any:
        inputs.clear()
        result = extract_features(*args, **kwargs)
        last = features_of(result).transpose(0, 1)
        found = (next((x for at, x in inputs.items() if at >= n), last) for n in numbers)
        # The layers may have been given a padded length.
        own = [state[: len(last)] for state in found]
        states[:] = map(encoder.layer_norm, own) if encoder.layer_norm_first else own
        return result

    def read(_encoder: Any, _args: Any, output: dict[str, Any]) -> None:
        norm = getattr(encoder, "layer_norm", None) or (lambda state: state)
        # A frozen encoder's norm stays frozen.
        with torch.set_grad_enabled(output["encoder_out"][0].requires_grad):
            states[:] = [norm(inputs[number]) for number in numbers]

    with ExitStack() as hooks:
        for place, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(note_input, place)))
        if isinstance(encoder, TransformerEncoder):
            hooks.enter_context(replaced(encoder, extract_features=extract_and_read))
        else:
            hooks.enter_context(encoder.register_forward_hook(read))
        yield states


def blank_padding(original: Callable[..., Tensor], model: Any, output: Any) -> Tensor:
    """Keeps decoders from reading padded frames. HuBERT means to, but changes only a copy."""
    logits, padding = original(model, output), output["encoder_padding_mask"]
    if padding is None:
        return logits
    only_blank = logits.new_full(logits.shape[-1:], -torch.inf)
    only_blank[0] = 0
    return torch.where(padding.T[..., None], only_blank, logits)

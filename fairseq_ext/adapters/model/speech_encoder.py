"""Reaching into the encoder of a wav2vec 2.0 or HuBERT: its masking, layers and padding."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from fairseq.models.wav2vec.wav2vec2 import TransformerEncoder
from torch import Tensor

from .wrappers import replaced

logger = logging.getLogger(__name__)


@cache
def _warn_of_no_masking() -> None:
    logger.warning(
        "the model masks no frames, so its two views differ by dropout alone; set its apply_mask "
        "and mask_prob"
    )


@contextmanager
def masking_times(model: Any, factor: float) -> Iterator[None]:
    """Multiply the model's `mask_prob` by `factor`."""
    if factor == 1:
        yield
        return
    modules = list(model.modules())
    owner = next((module for module in modules if "mask_prob" in vars(module)), None)
    if owner is None:
        raise ValueError(
            f"{type(model).__name__} has no mask_prob to multiply; set --cr-ctc-mask-factor 1"
        )
    if not owner.mask_prob or any(vars(module).get("apply_mask") is False for module in modules):
        _warn_of_no_masking()
    elif owner.mask_prob * factor >= 1:
        raise ValueError(
            f"--cr-ctc-mask-factor {factor:g} times the model's mask_prob {owner.mask_prob:g} "
            "asks for as many masked frames as there are; lower either, so that their product is "
            "below 1"
        )
    with replaced(owner, mask_prob=owner.mask_prob * factor):
        yield


@contextmanager
def reading_layers(model: Any, numbers: Sequence[int], states: list[Tensor]) -> Iterator[None]:
    """Fill `states` with these layers' outputs after the final norm, `[T, B, D]`.

    Layers count from 1. One that LayerDrop skips hands its input on.
    """
    if not numbers:
        yield
        return
    encoders = [module for module in model.modules() if isinstance(module, TransformerEncoder)]
    if len(encoders) != 1:
        raise ValueError(
            f"inter_ctc needs one encoder of the kind of wav2vec 2.0's, and {type(model).__name__} "
            f"has {len(encoders)}"
        )
    (encoder,), inputs = encoders, {}
    if max(numbers) >= len(encoder.layers):
        raise ValueError(
            f"--inter-ctc-layers must be below the model's last layer, {len(encoder.layers)}, got "
            f"{max(numbers)}"
        )
    extract_features = encoder.extract_features

    def note_input(place: int, _layer: Any, args: tuple[Tensor, ...]) -> None:
        inputs[place] = args[0]

    # In here the grad mode is the model's, so a frozen encoder's norm stays frozen.
    def extract_and_read(*args: Any, **kwargs: Any) -> Any:
        inputs.clear()
        result = extract_features(*args, **kwargs)
        last = result[0].transpose(0, 1)
        found = (next((x for at, x in inputs.items() if at >= n), last) for n in numbers)
        # The layers may have been given a padded length.
        own = [state[: len(last)] for state in found]
        states[:] = map(encoder.layer_norm, own) if encoder.layer_norm_first else own
        return result

    with ExitStack() as hooks, replaced(encoder, extract_features=extract_and_read):
        for place, layer in enumerate(encoder.layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(note_input, place)))
        yield


def blank_padding(original: Callable[..., Tensor], model: Any, output: Any) -> Tensor:
    """Stands in for `HubertCtc.get_logits`, which means to do this but changes only a copy."""
    logits, padding = original(model, output), output["encoder_padding_mask"]
    if padding is None:
        return logits
    only_blank = logits.new_full(logits.shape[-1:], -torch.inf)
    only_blank[0] = 0
    return torch.where(padding.T[..., None], only_blank, logits)

"""The states of a model's encoder and decoder, taken as its forward pass makes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from fairseq.models.wav2vec.wav2vec2 import TransformerEncoder
from torch import Tensor

from ...functional import not_compiled
from .wrappers import replaced, uncompiled


class States(NamedTuple):
    """`values` are `[B, T, D]`, and `padding`, `[B, T]`, is True where they mean nothing."""

    values: Tensor
    padding: Tensor

    def mean(self) -> Tensor:
        """`[B, D]` in at least fp32, over each sentence's own positions."""
        wide = torch.promote_types(self.values.dtype, torch.float32)
        total = self.values.masked_fill(self.padding[..., None], 0).sum(1, dtype=wide)
        return total / (~self.padding).sum(1, keepdim=True).clamp(min=1)


def _encoder(model: Any) -> Any:
    """RoBERTa's `encoder` includes its head, and a recogniser's is further inside."""
    encoder = getattr(model, "encoder", None)
    if encoder is None:
        return next((x for x in model.modules() if isinstance(x, TransformerEncoder)), None)
    return getattr(encoder, "sentence_encoder", encoder)


def _first(value: Any) -> Any:
    return next(iter(value), None) if isinstance(value, list | tuple) else value


def _states(encoder: Any, options: Mapping[str, Any], output: Any) -> States | None:
    output = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(encoder, TransformerEncoder):
        values, padding = output[0], options.get("padding_mask")
    elif isinstance(output, Mapping) and "encoder_out" in output:
        values, padding = _first(output["encoder_out"]), _first(output.get("encoder_padding_mask"))
        # Only fconv gives a pair, and only it puts the batch first.
        values = values if isinstance(output["encoder_out"], tuple) else values.transpose(0, 1)
    elif isinstance(output, tuple) and len(output) == 4:  # an LSTM's
        values, padding = output[0].transpose(0, 1), output[3].T
    else:
        return None
    if padding is None:
        padding = values.new_zeros(values.shape[:2], dtype=torch.bool)
    return States(values, padding.bool())


@contextmanager
def watching_states(model: Any) -> Iterator[dict[str, Any]]:
    """Gives the first pass's `encoder`, as `States`, and its `decoder`, as a tensor, if any."""
    found: dict[str, Any] = {}
    encoder, decoder = _encoder(model), uncompiled(getattr(model, "decoder", None))

    @not_compiled
    def note(_: Any, __: Any, options: Any, output: Any) -> None:
        found.setdefault("encoder", _states(uncompiled(encoder), options, output))

    with ExitStack() as undo:
        if encoder is not None:
            undo.enter_context(encoder.register_forward_hook(note, with_kwargs=True))
        if extract := getattr(decoder, "extract_features", None):

            def extract_and_note(*args: Any, **options: Any) -> Any:
                result = extract(*args, **options)
                found.setdefault("decoder", _first(result))
                return result

            undo.enter_context(replaced(decoder, extract_features=extract_and_note))
        yield found

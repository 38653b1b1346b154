"""Copying a wav2vec 2.0 or HuBERT between Hugging Face and fairseq, and proving that they agree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .families import PRETRAINING_HEAD, Family
from .transfer import check_close


def encoder_of(model: Any) -> Any:
    """Of a fairseq model, fine-tuned or not."""
    return model.w2v_encoder.w2v_model if hasattr(model, "w2v_encoder") else model


def _module_pairs(family: Family, theirs: Any, ours: Any) -> Iterator[tuple[Any, Any]]:
    base = theirs.base_model
    for their_name, our_name in family.pairs(ours):
        # fairseq leaves the projection out between equal widths.
        if our_name != "post_extract_proj" or ours.post_extract_proj is not None:
            yield base.get_submodule(their_name), ours.get_submodule(our_name)
    convolutions = (model.feature_extractor.conv_layers for model in (base, ours))
    for their_layer, our_layer in zip(*convolutions, strict=True):
        if hasattr(their_layer, "layer_norm"):
            yield their_layer.layer_norm, our_layer[2]
    if hasattr(theirs, "quantizer"):
        for their_name, our_name in PRETRAINING_HEAD.items():
            yield theirs.get_submodule(their_name), ours.get_submodule(our_name)


def parameter_pairs(family: Family, theirs: Any, ours: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """All but the CTC head's, whose rows differ in their order."""
    ours = encoder_of(ours)
    for their_module, our_module in _module_pairs(family, theirs, ours):
        yield from zip(their_module.parameters(), our_module.parameters(), strict=True)
    if getattr(theirs.base_model, "masked_spec_embed", None) is not None:
        yield theirs.base_model.masked_spec_embed, ours.mask_emb
    if hasattr(theirs, "quantizer"):
        yield theirs.quantizer.codevectors, ours.quantizer.vars


@torch.no_grad()
def check_speech(theirs: Any, ours: Any, rows: dict[int, int], name: object) -> None:
    """`rows` gives Hugging Face's row of the CTC head for each of fairseq's that has one."""
    audio = torch.randn(1, 8000, generator=torch.Generator().manual_seed(0))
    if rows:
        scores = ours.eval().get_normalized_probs(ours(source=audio, padding_mask=None), True)
        expected = scores.transpose(0, 1)[..., list(rows)]
        found = theirs.eval()(audio).logits.log_softmax(-1)[..., list(rows.values())]
    else:
        expected = ours.eval()(audio, mask=False, features_only=True)["x"]
        found = theirs.eval().base_model(audio).last_hidden_state
    check_close(expected, found, name, "trial audio")

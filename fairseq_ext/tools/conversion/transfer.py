"""Copying weights between a Hugging Face model and a fairseq one, and proving that they agree."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...files import MISSING_EXTRA, InputError

_TOLERANCE = 1e-3
# For the two settings that one library fixes. It is about what bf16 does to the same logits.
_ROUGHLY = 1e-2


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(MISSING_EXTRA) from None
    return transformers


@torch.no_grad()
def copy_weights(source: Any, target: Any, names: Iterable[tuple[str, str]]) -> None:
    """`names` are those of a module in `source` and of its counterpart in `target`."""
    for source_name, target_name in names:
        for kind in ("weight", "bias"):
            value = getattr(source.get_submodule(source_name), kind, None)
            if value is not None:
                getattr(target.get_submodule(target_name), kind).copy_(value)


def _probe(vocab_size: int) -> Tensor:
    tokens = torch.randint(4, vocab_size, (1, 6), generator=torch.Generator().manual_seed(0))
    tokens[0, 0], tokens[0, -1] = 0, 2
    return tokens


@torch.no_grad()
def fairseq_logits(model: Any, vocab_size: int, head: str | None = None) -> Tensor:
    """On a fixed text. This also makes a spectral norm set its normalised `weight`."""
    tokens = _probe(vocab_size)
    inputs = {"src_tokens": tokens, "src_lengths": torch.tensor([tokens.shape[1]])}
    if hasattr(model, "decoder"):
        inputs["prev_output_tokens"] = tokens.roll(1)
    return model.eval()(**inputs, classification_head_name=head)[0]


@torch.no_grad()
def check_agreement(ours: Any, theirs: Any, name: object, head: str | None = None) -> None:
    """This catches any setting that no named check knows. It changes both models' settings."""
    config = theirs.config

    def both() -> tuple[Tensor, Tensor]:
        found = theirs.eval()(input_ids=_probe(config.vocab_size)).logits
        return fairseq_logits(ours, config.vocab_size, head), found

    lm_head, activation = getattr(ours.encoder, "lm_head", None), getattr(config, "hidden_act", "")
    # With relu the two language-model heads are different functions, and neither is promised.
    if lm_head and activation == "relu":
        lm_head.activation_fn = torch.nn.functional.gelu
    gap = _gap(*both())
    # With the two settings made the same, the trial can be strict about all else.
    if lm_head:
        lm_head.activation_fn = torch.nn.functional.gelu
    for module in theirs.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-5
    check_close(*both(), name, "a trial text")
    if not gap < _ROUGHLY:
        raise InputError(
            f"{name} has layer_norm_eps {config.layer_norm_eps} and hidden_act {activation}. "
            "fairseq's eps is always 1e-5 and Hugging Face's language-model head always has gelu, "
            f"which here changes the logits by {gap:.2g} of the largest. To import it all the "
            "same, set layer_norm_eps to 1e-5 in a copy of its config.json"
        )


def _gap(expected: Tensor, found: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-3))


def check_close(expected: Tensor, found: Tensor, name: object, trial: str) -> None:
    if not (gap := _gap(expected, found)) < _TOLERANCE:
        raise InputError(
            f"{name} cannot be converted: on {trial}, fairseq's logits and Hugging Face's "
            f"differ by {gap:.2g} of the largest. It has weights that are not finite, or a setting "
            "that only one of them supports"
        )

"""Copying weights between a Hugging Face model and a fairseq one, and proving that they agree."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...files import MISSING_EXTRA, InputError

_TOLERANCE = 1e-3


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
    if hasattr(model.encoder, "lm_head"):
        # As in Hugging Face's. Both commands warn of that difference, and no weight depends on it.
        model.encoder.lm_head.activation_fn = torch.nn.functional.gelu
    return model.eval()(**inputs, classification_head_name=head)[0]


@torch.no_grad()
def check_agreement(expected: Tensor, model: Any, name: object) -> None:
    """`expected` are `fairseq_logits`. This catches any setting that no named check knows."""
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-5  # as in fairseq; `import-hf` has warned of another
    logits = model.eval()(input_ids=_probe(model.config.vocab_size)).logits
    check_close(expected, logits, name, "a trial text")


def check_close(expected: Tensor, found: Tensor, name: object, trial: str) -> None:
    gap = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-3))
    if not gap < _TOLERANCE:
        raise InputError(
            f"{name} cannot be converted: on {trial}, fairseq's logits and Hugging Face's "
            f"differ by {gap:.2g} of the largest. It has weights that are not finite, or a setting "
            "that only one of them supports"
        )

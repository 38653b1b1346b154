"""Models that cannot generate, and the state in which the others do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fairseq.models import FairseqEncoder, FairseqMultiModel

from ..model import communicates, refuse_if_unsuited, uncompiled, unwrap
from ..trainer import streams_kept


def models_in(model: Any) -> list[Any]:
    """Each language pair's, or the model itself."""
    whole = uncompiled(unwrap(model))
    return list(whole.models.values()) if isinstance(whole, FairseqMultiModel) else [whole]


def refines(model: Any) -> bool:
    """Whether it is non-autoregressive, and so is searched by iterative refinement."""
    return all(hasattr(part, "initialize_output_tokens") for part in models_in(model))


def refuse_if_cannot_generate(model: Any, purpose: str, may_refine: bool = False) -> None:
    for part in () if may_refine and refines(model) else models_in(model):
        refuse_if_unsuited(part)
        reorder = getattr(getattr(part, "encoder", None), "reorder_encoder_out", None)
        is_stub = getattr(reorder, "__func__", None) is FairseqEncoder.reorder_encoder_out
        if reorder is None or is_stub or not hasattr(part, "decoder"):
            raise ValueError(
                f"{purpose} needs a model that generates from a source, and {type(part).__name__} "
                "lacks a decoder, or an encoder with reorder_encoder_out; leave it out"
            )
    if communicates(model, training=False):
        raise ValueError(
            f"{purpose} takes another number of steps on each rank, which a model that "
            "communicates cannot, such as a sharded one; leave it out, or use --ddp-backend "
            "pytorch_ddp"
        )


@contextmanager
def generating(model: Any) -> Iterator[None]:
    """No dropout and no gradient. It leaves the model and the random streams as they were."""
    # A search leaves its beam in BART's attention, and old weights in fconv's caches.
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        with torch.no_grad(), streams_kept():
            model.eval()
            yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
        # The weights that autocast has cached lead to no gradient.
        torch.clear_autocast_cache()

"""Comparing a fused head with the model's own output layer, on a few rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...functional import Projection
from .placeholder import DeferProjection, Deferral, NotFusable
from .snapshot import Snapshot


def probe(
    model: nn.Module,
    output_layer: Callable[..., Any],
    call: Any,
    projection: Projection,
    vocab_size: int,
) -> None:
    """Raise `NotFusable` unless both give the same logits and, in training, the same gradients.

    `call` holds the arguments with which `output_layer` made `projection`. Gradients come from
    `autograd.grad`, which neither DDP nor the parameters' `.grad` notice.
    """
    args, kwargs = _few_rows(call)
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    sources = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    snapshot = Snapshot(model.modules(), thorough=True)

    def fused() -> Tensor:
        deferral = Deferral()
        with DeferProjection(deferral, vocab_size):
            logits = output_layer(*args, **kwargs)
        normalized = getattr(getattr(logits, "deferred", None), "normalized", False)
        small, _ = deferral.result(logits, normalized=normalized)
        logits = F.linear(small.views[0], small.weight, small.bias)  # type: ignore[arg-type]
        return logits.log_softmax(-1) if normalized else logits

    try:
        with snapshot.restored_after():
            own = _observe(output_layer(*args, **kwargs), sources)
        with snapshot.restored_after():
            ours = _observe(fused(), sources)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # a model can raise anything
        raise NotFusable(f"its output layer cannot be checked on a few rows ({error})") from None
    tolerance = max(1e-5, 4 * torch.finfo(projection.logit_dtype()).eps)
    for index, pair in enumerate(zip(own, ours, strict=True)):
        if not _agree(*pair, tolerance):
            kind = "gradients" if index else "logits"
            raise NotFusable(f"its output layer's {kind} are not those of a linear map")


def _few_rows(call: Any) -> Any:
    """Cut the features, and whatever has an entry per position, down to two along each axis."""
    features = next((x for x in tree_leaves(call) if isinstance(x, Tensor)), None)
    if features is None:
        raise NotFusable("its output layer is given no tensor")
    positions = features.shape[:-1]

    def cut(tensor: Tensor) -> Tensor:
        if tensor.shape[: len(positions)] != positions:
            return tensor.detach()
        rows = tensor.detach()[(slice(2),) * len(positions)].clone()
        # A mask that selects positions, as in a masked language model, must not select none.
        if rows.dtype == torch.bool and tensor.shape == positions:
            return rows.fill_(True)
        return rows.requires_grad_(rows.is_floating_point() and torch.is_grad_enabled())

    return tree_map_only(Tensor, cut, call)


def _observe(logits: Tensor, sources: list[Tensor]) -> list[Tensor | None]:
    """The logits and the gradients. A matrix is kept as its product with a random vector."""
    generator = torch.Generator().manual_seed(0)

    def random_like(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=generator, device="cpu").div(16).to(tensor)

    observed: list[Tensor | None] = [logits.detach().float()]
    if not logits.requires_grad:
        return observed + [None] * len(sources)
    # The weight may be the result of a graph that the real backward pass still needs.
    gradients = torch.autograd.grad(
        logits, sources, random_like(logits), retain_graph=True, allow_unused=True
    )
    for gradient in gradients:
        if gradient is not None and gradient.dim() == 2 and gradient.numel():
            gradient = gradient @ random_like(gradient[0])
        observed.append(None if gradient is None else gradient.float())
    return observed


def _agree(own: Tensor | None, ours: Tensor | None, tolerance: float) -> bool:
    if own is None or ours is None or own.shape != ours.shape:
        return own is ours
    size = float(own.nan_to_num(0, 0, 0).abs().max()) if own.numel() else 0
    return torch.allclose(own, ours, rtol=0, atol=tolerance * size, equal_nan=True)

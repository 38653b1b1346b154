"""The projection that is put off."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._engine import Projection, check_projection, not_compiled, without_autocast
from .dispatch import place_of
from .recipe import Linear, Recipe, Source, layout
from .tape import Slot, Tape
from .tensor import DeferredLogits, has_saved_tensor_hooks
from .weights import borrow, check_unchanged


class _Projection(torch.autograd.Function):
    """`F.linear`'s backward pass, for whatever has used the logits themselves."""

    @staticmethod
    def forward(ctx: Any, make: Any, features: Tensor, transposed: Tensor, _: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(features, transposed)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 4
        (features, transposed), wanted = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.reshape(len(features), transposed.shape[1])
        with without_autocast(features.device):
            return (
                None,
                gradient.mm(transposed.T) if wanted[1] else None,
                gradient.T.mm(features).T if wanted[2] else None,
                gradient.sum(0) if wanted[3] else None,
            )


def _can_defer(*tensors: Tensor | None) -> bool:
    plain = all(
        x is None or (type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided)
        for x in tensors
    )
    transformed = torch._C._are_functorch_transforms_active()
    return plain and not (transformed or has_saved_tensor_hooks())


def _defer(hidden: Tensor, weight: Tensor, bias: Tensor | None, keep: Any) -> Tensor:
    projection = Projection((hidden,), weight, bias)
    if not _can_defer(*projection.tensors) or not hidden.numel() or len(weight) < 2:
        return F.linear(hidden, weight, bias)
    check_projection(projection, ["hidden"])
    # `torch.compile` would take it apart as if it had values.
    compiler: Any = sys.modules.get("torch._dynamo.config")
    if hasattr(compiler, "nontraceable_tensor_subclasses"):
        compiler.nontraceable_tensor_subclasses.add(DeferredLogits)

    dtype, origin = projection.logit_dtype(), (weight, bias)
    # Copies, so that no later write reaches them. fairseq's features need one to be flat anyway.
    features = hidden.to(dtype).clone(memory_format=torch.contiguous_format)
    features, weight = features.view(-1, weight.shape[1]), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype).clone()
    linear = Linear(features, keep(weight) if weight is origin[0] else weight, bias)
    like = layout((*hidden.shape[:-1], len(weight)), dtype)
    slot = Slot(like.numel(), Recipe(Source(len(features), lambda: linear, origin), len(weight)))
    tape = Tape(linear.weight)

    def make() -> Tensor:
        logits = DeferredLogits.of(slot, tape, like, hidden.device)
        place = place_of(logits)

        def project() -> None:
            check_unchanged(linear.weight)
            operands = (features, linear.weight.T)
            aten = torch.ops.aten
            product = aten.mm(*operands) if bias is None else aten.addmm(bias, *operands)
            place.fill(product.view(place.shape))

        tape.steps.append(project)
        return logits

    with torch._C.DisableTorchFunctionSubclass():
        logits = _Projection.apply(make, features, weight.T, bias)
        logits._node = logits.grad_fn
    return logits


@not_compiled
def deferred_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(hidden, weight, bias)`, whose values are made only if a use needs them all.

    Views, rows, a bias, a factor, a mask of classes and `log_softmax` give such a tensor again.
    `gather`, `sum`, `mean`, `logsumexp`, `argmax`, `max`, `F.cross_entropy`, `F.nll_loss` and
    `F.ctc_loss` are answered a tile at a time. Anything else builds the logits, and goes on as
    PyTorch does. It keeps a copy of its inputs, so they may be changed afterwards.

    >>> import torch
    >>> logits = deferred_linear(torch.ones(1, 8), torch.zeros(4, 8))
    >>> logits.log_softmax(-1).gather(-1, torch.tensor([[2]])).exp()
    tensor([[0.2500]])
    """
    return _defer(hidden, weight, bias, Tensor.clone)


@not_compiled
def borrowed_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With no copy of the weight, which `deferring` guards instead."""
    return _defer(hidden, weight, bias, borrow)

"""The projection that is put off."""

from __future__ import annotations

import sys
import weakref
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._engine import Projection, check_projection, not_compiled
from . import weights
from .dispatch import is_plain, place_of
from .guards import guard
from .normalizer import Held, project_back
from .recipe import Linear, Recipe, Source, layout
from .rules import DTYPES
from .tape import Memory, Slot, Tape, settle
from .tensor import DeferredLogits, is_ordinary_state


class _Projection(torch.autograd.Function):
    """`F.linear`'s backward pass, for whatever has used the logits themselves."""

    @staticmethod
    def forward(ctx: Any, make: Any, features: Tensor, transposed: Tensor, _: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        # Only what torch would save, since it refuses a saved tensor that has changed.
        wanted = ctx.needs_input_grad
        ctx.save_for_backward(features if wanted[2] else None, transposed if wanted[1] else None)
        logits = make()
        tape = logits._memory.tape
        ctx.tape, ctx.held, ctx.roots = (
            weakref.ref(tape),
            Held(),
            logits._memory.recipe.source.roots,
        )
        tape.held[ctx.held] = ctx.roots
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        features, transposed = ctx.saved_tensors
        if (tape := ctx.tape()) is not None:
            tape.whole.release_after(ctx, ctx.roots)
        if gradient is None:
            return (None,) * 4
        gradient = gradient.reshape(-1, gradient.shape[-1])
        weight = None if transposed is None else transposed.T
        own, theirs, bias = project_back(gradient, features, weight, ctx.needs_input_grad[1:])
        return None, own, None if theirs is None else theirs.T, bias


@cache
def _copy_before_steps() -> None:
    """Logits that someone has kept may outlive the update."""

    def before_step(*_: Any) -> None:
        if weights.borrowed:
            settle(whole=True)
            for alias in weights.aliases():
                weights.copy(alias)

    register_optimizer_step_pre_hook(before_step)


def _can_defer(projection: Projection) -> bool:
    tensors = [x for x in projection.tensors if x is not None]
    if not all(is_plain(x) and x.dtype in DTYPES and x.numel() for x in tensors):
        return False
    try:
        check_projection(projection, ["hidden"])
    except ValueError:  # torch accepts more shapes, and has its own words for the rest
        return False
    return projection.width > 1 and is_ordinary_state()


def _defer(projection: Projection, keep: Any) -> Tensor:
    # `torch.compile` would take it apart as if it had values.
    compiler: Any = sys.modules.get("torch._dynamo.config")
    if hasattr(compiler, "nontraceable_tensor_subclasses"):
        compiler.nontraceable_tensor_subclasses.add(DeferredLogits)

    (hidden,), dtype = projection.views, projection.logit_dtype()
    origin: Any = projection.weight, projection.bias
    # A copy, so that no later write reaches it. fairseq's features need one to be flat anyway.
    features = hidden.to(dtype, memory_format=torch.contiguous_format, copy=True)
    features = features.view(-1, hidden.shape[-1])
    weight = origin[0].to(dtype)
    bias = None if origin[1] is None else origin[1].to(dtype, copy=True)
    linear = Linear(features, keep(weight) if weight is origin[0] else weight, bias)
    like = layout((*hidden.shape[:-1], len(weight)), dtype)
    recipe = Recipe(Source(len(features), lambda: linear, origin), len(weight))
    tape = Tape([linear.weight], like.numel())
    guard(tape)

    def make() -> Tensor:
        memory = Memory(Slot(like.numel(), dtype), tape, recipe)
        logits = DeferredLogits.of(memory, like, hidden.device)
        # With no graph, which might hold a tape that is joined to this one.
        place, kept, given = place_of(logits), linear.weight, features.detach()

        def project() -> None:
            weights.check_unchanged(kept)
            operands = (given, kept.T)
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

    Whatever works on each row alone gives such a tensor again: views, rows, `softmax`, `kl_div`
    and any pointwise operation. A reduction over the classes, as `gather`, `sum`, `topk` or
    `F.cross_entropy` is, takes a few rows at a time. Anything else builds the logits, and goes on
    as PyTorch does. It keeps a copy of its inputs, so they may be changed afterwards.

    >>> import torch
    >>> logits = deferred_linear(torch.ones(1, 8), torch.zeros(4, 8))
    >>> logits.log_softmax(-1).gather(-1, torch.tensor([[2]])).exp()
    tensor([[0.2500]])
    """
    projection = Projection((hidden,), weight, bias)
    if not _can_defer(projection):
        return F.linear(hidden, weight, bias)
    settle()
    return _defer(projection, Tensor.clone)


@not_compiled
def borrowed_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """With no copy of the weight, which `deferring` guards. None if it cannot be put off."""
    projection = Projection((hidden,), weight, bias)
    _copy_before_steps()
    return _defer(projection, weights.borrow) if _can_defer(projection) else None

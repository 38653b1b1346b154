"""Working through the data-parallel wrappers that the trainer puts around a model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from ...compat.older import class_if_any, is_checkpointed
from ...functional import not_compiled

FullyShardedDataParallel = class_if_any("fairseq.distributed.FullyShardedDataParallel")
BaseLayer = class_if_any("fairseq.modules.BaseLayer")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_trained: ContextVar[Any] = ContextVar("trained", default=None)


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def unwrap(model: Any) -> Any:
    """Without its data-parallel wrappers. One from `torch.compile` stays, so that it is used."""
    if isinstance(model, BaseFairseqModel):
        return model
    return next((m for m in model.modules() if isinstance(uncompiled(m), BaseFairseqModel)), model)


def weights(model: Any) -> Iterator[Tensor]:
    """Its parameters, but first, inside FSDP's forward pass, the views that stand in for them."""
    for module in model.modules():
        if hasattr(module, "flat_params"):
            break
        views = (x for x in vars(module).values() if isinstance(x, Tensor))
        yield from (view for view in views if isinstance(view._base, nn.Parameter))
        yield from module.parameters(recurse=False)
    yield from model.parameters()


def has_checkpointed_layers(model: nn.Module) -> bool:
    """Whether --checkpoint-activations is in force."""
    return any(map(is_checkpointed, model.modules()))


def communicates(model: nn.Module, training: bool = True) -> bool:
    """Whether its passes start collectives, so that all ranks must make the same ones."""
    known = (FullyShardedDataParallel, BaseLayer, *([nn.SyncBatchNorm] if training else []))
    return (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1) and any(
        isinstance(module, known) or getattr(module, "communicates", None) is True
        for module in model.modules()
    )


@contextmanager
def replaced(module: nn.Module, **values: Any) -> Iterator[None]:
    """Override methods or attributes of one module. None gives the class's own back."""
    attributes = vars(module)
    previous = {name: attributes.pop(name) for name in values if name in attributes}
    attributes.update({name: value for name, value in values.items() if value is not None})
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(previous)


def is_trained(model: Any) -> bool:
    """Whether it is, or is part of, the model that the running criterion was given."""
    given = _trained.get()
    return given is None or given is model or any(part is model for part in given.modules())


def inside_forward(
    model: Any, net_input: Mapping[str, Any], compute: Callable[[Any], Tensor]
) -> Tensor:
    """Run `compute(unwrapped model)` as the wrapper's forward pass, and return its loss.

    torch's DDP synchronises only what happens inside its `forward`, and judges which parameters
    are unused from what that returns.
    """
    inner, compute = unwrap(model), not_compiled(compute)
    token = _trained.set(inner)
    try:
        return compute(model) if inner is model else _as_forward(model, inner, net_input, compute)
    finally:
        _trained.reset(token)


def _as_forward(
    model: Any, inner: Any, net_input: Mapping[str, Any], compute: Callable[[Any], Tensor]
) -> Tensor:
    own = {name: vars(inner).get(name) for name in ("forward", *_HOOKS)}

    def forward(*_: Any, **__: Any) -> Tensor:
        with replaced(inner, **own):
            return compute(inner)

    # The model's hooks are for its real passes. One that changes a weight must not run twice.
    with replaced(inner, forward=forward, **{name: OrderedDict() for name in _HOOKS}):
        # torch's DDP cannot move no arguments at all to its device.
        return model(**net_input) if net_input else model(None)

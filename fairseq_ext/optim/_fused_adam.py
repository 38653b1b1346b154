"""The registered optimiser, and its place in fairseq's trainer.

Resuming asserts the class's name, so each class here has the name of the one that it stands for.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextvars import ContextVar
from functools import wraps
from itertools import chain
from typing import Any

import torch
from fairseq import optim
from fairseq.optim import adam
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from torch import Tensor, nn

from ..compat.imports import around
from ..compat.models import fast_path_copies
from ..compat.optimizer_name import OPTIMIZER
from ._adam import Adam, refuse, unused

logger = logging.getLogger(__name__)

_keeps_wrapper: ContextVar[bool] = ContextVar("keeps_wrapper", default=False)
"""Whether the trainer that is building its optimiser wants stock's fp32 copies."""


class FairseqAdam(optim.FairseqOptimizer):
    optimizer_config = adam.FairseqAdam.optimizer_config
    may_defer = False
    """Whether the trainer's scaling and clipping may wait for the step."""

    def __init__(self, cfg: Any, params: list[Any]) -> None:
        super().__init__(cfg)
        if getattr(cfg, "fp16_adam_stats", False):
            refuse("--fp16-adam-stats")
        if getattr(cfg, "tpu", False):
            refuse("a TPU")
        self._optimizer = Adam(params, **self.optimizer_config)

    def all_reduce_grads(self, module: Any) -> None:
        """The trainer calls it when the update's last backward pass is over."""
        super().all_reduce_grads(module)
        self._optimizer.defers = self.may_defer

    def multiply_grads(self, c: float | Tensor) -> None:
        self._optimizer.multiply_grads(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Any = None) -> Tensor:
        norm = self._optimizer.gradient_norm()
        norm = aggregate_norm_fn(norm) if aggregate_norm_fn else norm
        if max_norm > 0:
            self.multiply_grads((float(max_norm) / (norm + 1e-6)).clamp_(max=1))
        return norm

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()


class FP16Optimizer(optim.FP16Optimizer):
    """Stock's loss scaler and clipping. The copies to and from fp32 are made inside the step."""

    def __init__(self, cfg: Any, params: list[Tensor], **options: Any) -> None:
        inner = optim.build_optimizer(cfg.optimizer, params)
        common = cfg.common
        inner.optimizer.keep_fp32_weights(not (common.fp16_no_flatten_grads or common.bf16))
        # An unused parameter has a place, and no memory.
        masters = inner.optimizer.masters
        copies = [masters.get(x, torch.empty(x.shape, device="meta")) for x in params]
        super().__init__(cfg, params, inner, copies, **options)

    @property
    def params(self) -> Iterator[Tensor]:
        """As in stock, the fp32 weights, which the next step copies into the model."""
        return iter(self.optimizer.masters.values())

    def _sync_fp16_grads_to_fp32(self) -> None:
        pass

    def _sync_fp32_params_to_fp16(self) -> None:
        pass

    def zero_grad(self) -> None:
        self.fp32_optimizer.zero_grad()
        self._needs_sync = False
        self._multiply_factor = 1.0 / float(self.scaler.loss_scale) if self.scaler else 1.0

    def all_reduce_grads(self, module: Any) -> None:
        self.fp32_optimizer.all_reduce_grads(module)


def _is_ours(cfg: Any) -> bool:
    return optim.OPTIMIZER_REGISTRY.get(getattr(cfg.optimizer, "_name", None)) is FairseqAdam


def _obstacles(cfg: Any, modules: list[Any]) -> Iterator[str]:
    ranks = cfg.distributed_training
    if cfg.optimization.use_bmuf:
        yield "--use-bmuf"
    if ranks.ddp_backend in ("slowmo", "slow_mo"):
        yield f"--ddp-backend {ranks.ddp_backend}"
    if ranks.zero_sharding != "none":
        yield f"--zero-sharding {ranks.zero_sharding}"
    if getattr(ranks, "cpu_offload", False):
        yield "--cpu-offload"
    if any(isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.sparse for x in modules):
        yield "sparse gradients"


def _leave_out_unused_copies(modules: list[Any]) -> None:
    for module in modules:
        for name in fast_path_copies(module):
            if (parameter := module._parameters.get(name)) is not None:
                unused[parameter] = True
    # `legacy_ddp` would give them gradients of zeros, and reduce those. torch's DDP does not.
    for wrapper in (module for module in modules if "per_device_params" in vars(module)):
        lists = [[x for x in own if x not in unused] for own in wrapper.per_device_params]
        wrapper.per_device_params = lists
        wrapper.buffer_size = min(wrapper.buffer_size, sum(x.numel() for x in chain(*lists)))


def _build_for(trainer: Any, modules: list[Any], build: Any) -> None:
    """A task that has a step of its own may read or edit the gradients, so it finds stock's."""
    step = getattr(getattr(trainer.task, "optimizer_step", None), "__func__", None)
    has_own_step = trainer.task is not None and step is not FairseqTask.optimizer_step
    if has_own_step:
        logger.info(
            f"{type(trainer.task).__name__} has an optimizer_step of its own, so {OPTIMIZER} keeps "
            "the gradients as adam does, and only its kernel is fused"
        )
    else:
        _leave_out_unused_copies(modules)
    token = _keeps_wrapper.set(has_own_step)
    try:
        build(trainer)
    finally:
        _keeps_wrapper.reset(token)
    wrapper = trainer._optimizer
    inner = getattr(wrapper, "fp32_optimizer", getattr(wrapper, "wrapped_optimizer", wrapper))
    inner.may_defer = inner.optimizer.supports_step_with_scale = not has_own_step
    if type(wrapper).__name__ == "AMPOptimizer":
        wrapper.multiply_grads = inner.multiply_grads


def register() -> None:
    """Unless the user's own code has taken the name."""
    if OPTIMIZER in optim.OPTIMIZER_REGISTRY:
        return
    optim.register_optimizer(OPTIMIZER, dataclass=adam.FairseqAdamConfig)(FairseqAdam)
    build_fp16 = optim.FP16Optimizer.build_optimizer.__func__

    @around(Trainer, "_build_optimizer")
    def _(build: Any, trainer: Any) -> None:
        if not _is_ours(trainer.cfg):
            return build(trainer)
        modules = [*trainer.model.modules(), *trainer.criterion.modules()]
        for obstacle in _obstacles(trainer.cfg, modules):
            refuse(obstacle)
        return _build_for(trainer, modules, build)

    @wraps(build_fp16)
    def build_wrapper(cls: type, cfg: Any, params: Any, **options: Any) -> Any:
        if _is_ours(cfg) and not _keeps_wrapper.get():
            return FP16Optimizer(cfg, list(params), **options)
        return build_fp16(cls, cfg, params, **options)

    optim.FP16Optimizer.build_optimizer = classmethod(build_wrapper)

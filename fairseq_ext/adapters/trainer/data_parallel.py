"""What each --ddp-backend needs before it can serve our criterions."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fairseq import utils
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.models import FairseqMultiModel
from fairseq.trainer import Trainer
from torch.nn.parallel import DistributedDataParallel

from ...compat.imports import source_has
from ...compat.older import is_fsdp
from ..model import communicates, has_checkpointed_layers, unwrap

logger = logging.getLogger(__name__)


def allow_dynamic_graph(trainer: Any) -> bool:
    """Returns whether the criterion must bypass torch's DDP, whose gradients are then averaged."""
    # Ranks that reach different parameters would wait for each other for ever. DDP's search for
    # unused ones cannot see into checkpointed layers, and it refuses two passes through them.
    settings = trainer.cfg.distributed_training
    if has_checkpointed_layers(trainer.get_model()):
        return settings.ddp_backend in ("c10d", "pytorch_ddp")
    settings.find_unused_parameters = True
    return False


def refuse_if_unshardable(trainer: Any, obstacle: str | None) -> None:
    """`obstacle` is the criterion's own reason, if it has one."""
    if utils.has_parameters(trainer.get_criterion()):
        obstacle = "fairseq cannot shard a criterion's own parameters; keep them in the model"
    elif isinstance(unwrap(trainer.get_model()), FairseqMultiModel):
        obstacle = "the task runs each language pair's model alone, where it has no whole weights"
    if obstacle:
        raise ValueError(
            f"--ddp-backend fully_sharded cannot be used: {obstacle}. Use --ddp-backend "
            "pytorch_ddp or legacy_ddp"
        )


def _torch_ddp(model: torch.nn.Module) -> DistributedDataParallel | None:
    """fairseq puts a wrapper of its own around it."""
    wrapper: Any = model
    while wrapper is not None and not isinstance(wrapper, DistributedDataParallel):
        wrapper = wrapper._modules.get("module", wrapper._modules.get("_orig_mod"))
    return wrapper


def obstacle_to_skipping(
    trainer: Any, criterion_communicates: bool, *, training: bool, last_micro_batch: bool
) -> str | None:
    """Why this rank cannot drop the rest of a batch, or validate one again, if it cannot."""
    if trainer.data_parallel_world_size == 1:
        return None
    if is_fsdp(trainer) or communicates(trainer.get_model()):
        return "the model communicates in its passes"
    if trainer.cfg.distributed_training.ddp_backend == "slowmo":
        return "slowmo communicates in its passes"
    if criterion_communicates:
        return "the criterion may communicate; one that never does can set communicates = False"
    # fairseq pauses only the model's wrapper between the batches of an update.
    if _torch_ddp(trainer.criterion) is not None:
        return "pytorch_ddp communicates for a criterion's parameters, which legacy_ddp does not"
    if _torch_ddp(trainer.model) is None:
        return None
    if trainer.cfg.distributed_training.broadcast_buffers:
        return "--broadcast-buffers communicates in the forward pass"
    # fairseq's main branch goes on zeroing that rank's gradients, even once they are averaged.
    if training and (last_micro_batch or source_has(Trainer, "has_oom")):
        return "pytorch_ddp sends gradients in the backward pass, which legacy_ddp does not"
    return None


class BypassedGradients:
    """Averages the gradients of an update in which the task never called torch's DDP wrapper.

    A task that hands the criterion a sub-model does that, and each rank would then train alone.
    """

    def __init__(self) -> None:
        self._bypassed: DistributedDataParallel | None = None
        self._reducer: LegacyDistributedDataParallel | None = None

    @contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        if (ddp := _torch_ddp(model)) is None:
            yield
            return

        def used(*_: object) -> None:
            if torch.is_grad_enabled():
                self._bypassed = None

        self._bypassed = ddp
        try:
            with ddp.register_forward_pre_hook(used):
                yield
        finally:
            self._bypassed = None

    def average(self) -> None:
        if (ddp := self._bypassed) is not None:
            if self._reducer is None:
                logger.info("the task bypasses torch's DDP, so we average the ranks' gradients")
                self._reducer = LegacyDistributedDataParallel(ddp.module, ddp.process_group)
            self._reducer.all_reduce_grads()

"""--term-gradients-every: the norm of each term's part of an update's gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from fairseq.distributed.utils import all_gather_list
from fairseq.logging import metrics
from fairseq.utils import has_parameters
from torch import Tensor

from ...compat.older import is_fsdp
from ..model import communicates, has_checkpointed_layers

# Just after `gnorm`. It also tells these meters from others, in a checkpoint too.
_PRIORITY = 401


def _loss_scale(optimizer: Any) -> float:
    scaler: Any = getattr(optimizer, "scaler", None)
    if scaler is None:
        return 1.0
    return scaler.loss_scale if hasattr(scaler, "loss_scale") else scaler.get_scale()


def _through_checkpoints(
    model: Any, loss: Tensor, weights: Sequence[Tensor], upstream: Tensor
) -> list[Tensor | None]:
    """fairseq's checkpoints refuse `autograd.grad`, and update a batch norm each time they run."""
    kept, buffers = [x.grad for x in weights], [(x, x.clone()) for x in model.buffers()]
    try:
        for weight in weights:
            weight.grad = None
        loss.backward(upstream, retain_graph=True)
        return [weight.grad for weight in weights]
    finally:
        for weight, gradient in zip(weights, kept, strict=True):
            weight.grad = gradient
        for buffer, value in buffers:
            buffer.data.copy_(value)


class TermGradients:
    """Each part takes a backward pass of its own, and a copy of the gradient in fp32."""

    def __init__(self) -> None:
        self.every = 0
        self._model: Any = None
        self._scale = 1.0
        self._weights: list[Tensor] = []
        self._sums: dict[str, Tensor] = {}

    def refuse_if_unsuited(self, trainer: Any) -> None:
        backend = trainer.cfg.distributed_training.ddp_backend
        obstacles = {
            f"--ddp-backend {backend}": is_fsdp(trainer) or backend == "slowmo",
            "--use-bmuf": trainer.cfg.optimization.use_bmuf,
            # Its own backward passes would set off the wrapper around the criterion's weights.
            f"a term that has weights, --checkpoint-activations and {backend}": (
                backend in ("c10d", "pytorch_ddp")
                and trainer.data_parallel_world_size > 1
                and has_checkpointed_layers(trainer.get_model())
                and has_parameters(trainer.get_criterion())
            ),
            "a model that communicates in its passes": communicates(trainer.get_model()),
        }
        if self.every and (obstacle := next(filter(obstacles.get, obstacles), None)):
            raise ValueError(f"--term-gradients-every does not work with {obstacle}; leave it out")

    def begin_update(self, trainer: Any) -> None:
        self._weights, self._sums = [], {}
        if self.every and (trainer.get_num_updates() + 1) % self.every == 0:
            self._model, self._scale = trainer.get_model(), _loss_scale(trainer.optimizer)
            weights = chain(self._model.parameters(), trainer.get_criterion().parameters())
            self._weights = [weight for weight in dict.fromkeys(weights) if weight.requires_grad]

    def drop(self) -> None:
        """When the trainer drops its own gradients."""
        self._sums = {}

    def watch(self, loss: Tensor, parts: Callable[[], Mapping[str, Tensor]]) -> None:
        """Only the backward pass of `loss` knows the task's factor and the loss scale."""
        if self._weights and loss.requires_grad:
            loss.register_hook(partial(self._add, dict(parts())))

    def _sum(self, name: str) -> Tensor:
        if name not in self._sums:
            size = sum(weight.numel() for weight in self._weights)
            self._sums[name] = self._weights[0].new_zeros(size, dtype=torch.float32)
        return self._sums[name]

    def _add(self, parts: dict[str, Tensor], upstream: Tensor) -> None:
        weights = self._weights
        while parts:
            name, part = parts.popitem()
            sums = self._sum(name).split([weight.numel() for weight in weights])
            if not part.requires_grad:
                continue
            given = upstream.reshape_as(part).to(part)
            found: Sequence[Tensor | None]
            if has_checkpointed_layers(self._model):
                found = _through_checkpoints(self._model, part, weights, given)
            else:
                found = torch.autograd.grad(part, weights, given, True, allow_unused=True)
            for total, gradient in zip(sums, found, strict=True):
                if gradient is not None:
                    total.view(gradient.shape).add_(gradient)

    def log(self, trainer: Any, sample_size: float) -> None:
        """After an update that was made."""
        if self._weights:
            self._log_norms(trainer, float(sample_size) or 1.0)
        self._weights, self._sums = [], {}
        # fairseq would show a meter that this interval has not fed as None.
        for meters in metrics.get_active_aggregators():
            for entry in [x for x in meters.priorities if x[0] == _PRIORITY]:
                if not meters[entry[-1]].count:
                    del meters[entry[-1]]
                    meters.priorities.remove(entry)

    def _log_norms(self, trainer: Any, sample_size: float) -> None:
        names, group = list(self._sums), trainer.data_parallel_process_group
        several = trainer.data_parallel_world_size > 1
        # A model's losses may differ between batches, and so between ranks.
        for name in sorted(set(chain(*all_gather_list(names, group))) if several else names):
            total = self._sum(name)
            if several:
                dist.all_reduce(total, group=group)
            # In blocks, since a sum of very many squares in fp32 loses digits.
            norm = torch.stack([block.norm() for block in total.split(2**16)]).norm()
            value = float(norm) / self._scale / sample_size
            # In fp16 a part may overflow although the whole does not. It would spoil the means.
            if math.isfinite(value):
                metrics.log_scalar(f"gnorm_{name}", value, priority=_PRIORITY)
                _keep_three_digits(f"gnorm_{name}", value)


def _keep_three_digits(name: str, value: float) -> None:
    """A term's part may be thousands of times smaller than the whole."""
    digits = next((n for n in range(3, 12) if abs(value) >= 10 ** (2 - n)), 3)
    for meters in metrics.get_active_aggregators():
        meters[name].round = digits

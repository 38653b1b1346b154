"""What a whole update would cost on a GPU: fairseq's own trainer, counted on the meta device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.counter import Counter, counting
from benchmarks.recipes import Recipe
from benchmarks.updates import Updates
from fairseq_ext.functional._engine import backends

_OPTIMIZER_METHODS = ("zero_grad", "all_reduce_grads", "multiply_grads", "clip_grad_norm", "step")


class UpdateCost(NamedTuple):
    seconds: float
    further_seconds: float
    """Of each batch after the first, whose gradients are added to those that are there."""
    peak_bytes: int
    further_peak_bytes: int
    optimizer_bytes: int
    optimizer_launches: int
    parameters: int
    """Those that get a gradient."""

    def seconds_at(self, update_freq: int) -> float:
        return self.seconds + (update_freq - 1) * self.further_seconds

    def peak_at(self, update_freq: int) -> int:
        return self.peak_bytes if update_freq == 1 else self.further_peak_bytes


class _TrainerCounter(Counter):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        peak = self.cost.peak_bytes
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # Autograd adds up gradients in place, unless a dispatch mode, like this, watches.
        in_backward = torch._C._current_autograd_node() is not None
        if func is torch.ops.aten.add.Tensor and in_backward and args[0].is_contiguous():
            self.cost.peak_bytes = peak
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        result = super()._run(func, name, args, kwargs)
        # The trainer reads the loss and the gradient's norm. A number that has no value is 1.
        is_number = isinstance(result, Tensor) and result.is_meta and not result.dim()
        if is_number and result not in self._values:
            self._values[result] = torch.ones((), dtype=result.dtype, device="cpu")
        return result


class _MetaUpdates(Updates):
    def _build_trainer(self, cfg: Any, task: Any, device: torch.device) -> Any:
        move = nn.Module.to
        with (
            patch.object(Tensor, "cpu", lambda x: x),  # RoBERTa draws its weights there
            patch.object(nn.Module, "to", lambda module, **_: move(module, device)),
        ):
            trainer = super()._build_trainer(cfg, task, device)
        # Stock files its flat fp32 weights under the device's index, and this device has none.
        with patch.object(torch.cuda, "current_device", lambda: None):
            trainer._build_optimizer()
        trainer.cuda, trainer.device = True, device
        return trainer


def _new(like: Tensor, *data: Any) -> Tensor:
    """The meta device would drop a list's values before the counter sees them."""
    if like.is_meta and data and isinstance(data[0], list):
        return torch.tensor(data[0], dtype=like.dtype).to("meta")
    return torch._C.TensorBase.new(like, *data)


def _apex_step(adam: Any, closure: None = None) -> None:
    """apex's `multi_tensor_adam` reads and writes what torch's kernel does with no scale."""
    (weights,) = adam.param_groups[0]["params"]
    state = adam.state[weights]
    if not state:
        state.update(exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights))
    lists: Any = [[x] for x in (weights.data, weights.grad, *state.values())]
    numbers: Any = dict.fromkeys(("lr", "beta1", "beta2", "weight_decay", "eps"), 0.5)
    torch._fused_adamw_(*[*lists, [], [torch.ones(())]], **numbers, amsgrad=False, maximize=False)


@contextmanager
def on_meta(flags: str, apex: bool = False) -> Iterator[tuple[Updates, Counter]]:
    """A trainer that has made its first update, in which heads are found and moments are made."""
    from fairseq import utils
    from fairseq.logging import metrics
    from fairseq.optim.adam import Adam

    from fairseq_ext.adapters.trainer import Step

    with (
        patch.multiple(backends, _KERNEL_DEVICE="meta", kernels_agree=lambda *_: True),
        patch.object(utils, "move_to_cuda", partial(utils.move_to_cuda, device="meta")),
        patch.object(Tensor, "new", _new),
        # The meta device has no generator of its own.
        patch.object(Step, "generator", lambda *_: torch.Generator()),
        patch.object(Adam, "step", _apex_step if apex else Adam.step),
        counting(counter := _TrainerCounter()),
    ):
        updates = _MetaUpdates(flags, "--cpu --data-buffer-size 0", device="meta")
        # fairseq's meters are the process's, and cannot mix this device's numbers with others.
        metrics.reset()
        try:
            updates()
            yield updates, counter
        finally:
            metrics.reset()


def cost_of(recipe: Recipe, fused: bool, optimizer: str) -> UpdateCost:
    """`optimizer` may also be `apex`: `adam`, as it is where apex is installed."""
    spent = [0, 0]

    def charged(method: Any, *args: Any, **kwargs: Any) -> Any:
        before = counter.cost.bytes, counter.cost.launches
        result = method(*args, **kwargs)
        spent[0] += counter.cost.bytes - before[0]
        spent[1] += counter.cost.launches - before[1]
        return result

    flags = recipe.flags(fused, optimizer.replace("apex", "adam"))
    with on_meta(flags, apex=optimizer == "apex") as (updates, counter):
        counter.restart(keep_memory=True)
        wrapper = updates.trainer.optimizer
        methods: Any = {x: partial(charged, getattr(wrapper, x)) for x in _OPTIMIZER_METHODS}
        with patch.multiple(wrapper, **methods):
            updates()
        one = counter.cost
        counter.restart(keep_memory=True)
        updates(2)
        two = counter.cost
    return UpdateCost(
        seconds=one.modelled_seconds,
        further_seconds=two.modelled_seconds - one.modelled_seconds,
        peak_bytes=one.peak_bytes,
        further_peak_bytes=two.peak_bytes,
        optimizer_bytes=spent[0],
        optimizer_launches=spent[1],
        parameters=sum(x.numel() for x in updates.trainer.model.parameters() if x.grad is not None),
    )

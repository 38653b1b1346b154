"""Repairs to fairseq's data-parallel plumbing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any

from .changes import mends
from .models import fast_path_copies

DDP_MODULE = "fairseq.models.distributed_fairseq_model"
LEGACY_DDP_MODULE = "fairseq.distributed.legacy_distributed_data_parallel"


def allow_ddp_on_cpu(fairseq_module: ModuleType) -> bool:
    """fairseq always passes `device_ids`, which torch refuses for a model on the CPU."""
    wrap = fairseq_module.DistributedDataParallel

    def wrap_on_any_device(module: Any, **options: Any) -> Any:
        if all(parameter.device.type == "cpu" for parameter in module.parameters()):
            options.update(device_ids=None, output_device=None)
        return wrap(module=module, **options)

    vars(fairseq_module)["DistributedDataParallel"] = wrap_on_any_device
    return True


def hide_unused_copies(fairseq_module: ModuleType) -> bool:
    """torch's DDP waits for gradients that the BetterTransformer copies never get.

    Freezing them would change the optimiser's parameter list, and so break its saved state.
    """
    wrap = fairseq_module.DistributedDataParallel

    def wrap_without_copies(module: Any, **options: Any) -> Any:
        module._ddp_params_and_buffers_to_ignore = [
            *getattr(module, "_ddp_params_and_buffers_to_ignore", ()),
            *(
                f"{path}.{name}"
                for path, layer in module.named_modules()
                for name in fast_path_copies(layer)
            ),
        ]
        return wrap(module=module, **options)

    vars(fairseq_module)["DistributedDataParallel"] = wrap_without_copies
    return True


def end_no_sync_on_error(module: ModuleType) -> bool:
    """Out of memory inside `no_sync`, a rank would never send gradients again."""

    @contextmanager
    def no_sync(self: Any) -> Iterator[None]:
        before, self.accumulate_grads = self.accumulate_grads, True
        try:
            yield
        except RuntimeError as error:
            if "out of memory" in str(error):  # any other ends the run
                mends("legacy-ddp-recovery")
            raise
        finally:
            self.accumulate_grads = before

    module.LegacyDistributedDataParallel.no_sync = no_sync
    return True


def allow_gather_on_cpu(module: ModuleType) -> bool:
    """`all_gather_list`, which `fairseq-validate` uses on several ranks, needs a CUDA buffer."""
    import torch

    gather = module.all_gather_list

    @wraps(gather)
    def all_gather_list(data: Any, group: Any = None, max_size: int = 16384) -> list[Any]:
        if torch.cuda.is_available():
            return gather(data, group=group, max_size=max_size)
        group = module.get_global_group() if group is None else group
        gathered = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(gathered, data, group=group)
        return gathered

    # fairseq keeps its buffers as attributes of whatever function has this name.
    vars(module)["all_gather_list"] = all_gather_list
    return True


def accept_local_rank(module: ModuleType) -> bool:
    """torch.distributed.launch now spells fairseq's --local_rank with a hyphen."""
    add_args = module.add_distributed_training_args

    @wraps(add_args)
    def add_args_with_alias(parser: Any, *args: Any, **options: Any) -> Any:
        group, parse = add_args(parser, *args, **options), parser.parse_args
        flags = parser._option_string_actions

        def parse_args(*args: Any, **options: Any) -> Any:
            # Not earlier, because a task or a model may have a flag of this name.
            if "--local_rank" in flags:
                flags.setdefault("--local-rank", flags["--local_rank"])
            return parse(*args, **options)

        parser.parse_args = parse_args
        return group

    vars(module)["add_distributed_training_args"] = add_args_with_alias
    return True


def skip_empty_batches(module: ModuleType) -> bool:
    """fairseq-validate hands one to a rank that has run out, and no stock criterion takes it."""
    valid_step = module.FairseqTask.valid_step

    @wraps(valid_step)
    def step_unless_empty(
        self: Any, sample: Any, model: Any, criterion: Any, *args: Any, **options: Any
    ) -> Any:
        empty = isinstance(sample, dict) and not sample
        if empty and type(criterion).__module__.startswith("fairseq."):
            return 0, 0, {}
        return valid_step(self, sample, model, criterion, *args, **options)

    module.FairseqTask.valid_step = step_unless_empty
    return True


def use_averaged_gradients(module: ModuleType) -> bool:
    """The fp16 optimiser reads the gradients only after a backward pass of its own.

    A rank that has just run out of memory made none, and would step on zeros, or miss an overflow.
    """
    average = module.FP16Optimizer.all_reduce_grads

    @wraps(average)
    def all_reduce_grads(self: Any, model: Any) -> None:
        average(self, model)
        if hasattr(model, "all_reduce_grads") and not self._needs_sync and mends("fp16-recovery"):
            self._needs_sync = True

    module.FP16Optimizer.all_reduce_grads = all_reduce_grads
    return True


def keep_amp_in_step(module: ModuleType) -> bool:
    """Each rank's scaler acts on what that rank alone has seen."""
    clip = module.AMPOptimizer.clip_grad_norm

    @wraps(clip)
    def clip_grad_norm(self: Any, max_norm: float, aggregate_norm_fn: Any = None) -> Any:
        # torch makes the scale in the first backward pass, which a rank out of memory misses.
        if self.scaler.is_enabled() and self.scaler._scale is None:
            self.scaler.scale(next(iter(self.params)).new_zeros((), dtype=module.torch.float32))
        norm = clip(self, max_norm, aggregate_norm_fn)
        # An overflow in another rank's shard. The step looks at the gradients again, and skips.
        if aggregate_norm_fn and self.scaler.is_enabled() and not norm.isfinite().all():
            own = self.scaler._found_inf_per_device(self.optimizer).values()
            if not any(own) and mends("amp-recovery"):
                for parameter in self.params:
                    if parameter.grad is not None:
                        parameter.grad.fill_(module.torch.inf)
        return norm

    module.AMPOptimizer.clip_grad_norm = clip_grad_norm
    return True

"""Repairs for `--fp16`: on the CPU, and with sharding."""

from __future__ import annotations

from functools import wraps
from types import ModuleType
from typing import Any

from .imports import Overlay


def flatten_on_cpu(module: ModuleType) -> bool:
    """The optimiser files its flat fp32 copy under the current CUDA device.

    It later looks the parameters up by their own device's index, which on the CPU is None. So a
    machine without a GPU fails, and one with a GPU never updates them.
    """
    torch, mixin = module.torch, module._FP16OptimizerMixin
    build = mixin.build_fp32_params.__func__

    @wraps(build)
    def build_fp32_params(cls: type, args: Any, params: Any, *rest: Any, **options: Any) -> Any:
        params = list(params)
        if all(parameter.device.type == "cpu" for parameter in params):
            cuda = Overlay(torch.cuda, current_device=lambda: None)
            vars(module)["torch"] = Overlay(torch, cuda=cuda)
        try:
            return build(cls, args, params, *rest, **options)
        finally:
            vars(module)["torch"] = torch

    mixin.build_fp32_params = classmethod(build_fp32_params)
    return True


def skip_overflow_on_cpu(module: ModuleType) -> bool:
    """After an overflow the trainer calls `torch.tensor(0.0).cuda()`, and never uses the result."""
    torch = module.torch

    def tensor(*args: Any, **options: Any) -> Any:
        result = torch.tensor(*args, **options)
        # Asked only now: asking at import would start CUDA before the trainer forks.
        if not torch.cuda.is_available():
            result.cuda = result.detach
        return result

    vars(module)["torch"] = Overlay(torch, tensor=tensor)
    return True


def halve_before_sharding(module: ModuleType) -> bool:
    """For --memory-efficient-fp16, fairscale now wants halves, and fairseq makes them later."""
    torch, init = module.torch, module.FullyShardedDataParallel.__init__

    @wraps(init)
    def init_with_halves(self: Any, *args: Any, **options: Any) -> None:
        if options.get("compute_dtype") is torch.float16 and not options.get("mixed_precision"):
            (args[0] if args else options["module"]).half()
        init(self, *args, **options)

    module.FullyShardedDataParallel.__init__ = init_with_halves
    return True

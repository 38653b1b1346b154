"""Repairs for `--fp16`, `--bf16` and `--amp`."""

from __future__ import annotations

from functools import wraps
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .changes import mends
from .imports import Overlay

MASKING_MODELS = {
    "fairseq.models.hubert.hubert": "HubertModel",
    "fairseq.models.speech_to_text.s2t_wav_transformer": "SpeechWavTransformerEncoder",
}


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
            if torch.cuda.is_available():
                mends("fp16-on-cpu")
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


def allow_bf16_without_tpu(module: ModuleType) -> bool:
    """On the command line `--bf16` implies `--tpu`, which is kept only where it could work."""
    parse = module.parse_args_and_arch

    @wraps(parse)
    def parse_args_and_arch(parser: Any, input_args: Any = None, *rest: Any, **options: Any) -> Any:
        result = parse(parser, input_args, *rest, **options)
        args = result[0] if isinstance(result, tuple) else result
        if getattr(args, "bf16", False) and find_spec("torch_xla") is None:
            args.tpu = getattr(parser.parse_known_args(input_args)[0], "tpu", False)
        return result

    vars(module)["parse_args_and_arch"] = parse_args_and_arch
    return True


def unscale_once(module: ModuleType) -> bool:
    """The gradients are unscaled for clipping under one name, and for the step under another."""
    step = module.AMPOptimizer.step

    @wraps(step)
    def step_if_finite(self: Any, *args: Any, **options: Any) -> Any:
        states = self.scaler._per_optimizer_states if self.scaler.is_enabled() else {}
        if (clipped := states.get(id(self.optimizer))) is not None and mends("amp-unscaling"):
            self.scaler._check_inf_per_device(self.fp32_optimizer)
            states[id(self.fp32_optimizer)]["stage"] = clipped["stage"]
        return step(self, *args, **options)

    module.AMPOptimizer.step = step_if_finite
    return True


def mask_under_autocast(module: ModuleType) -> bool:
    """The speech encoders write their fp32 mask embedding into half-precision features."""
    model = getattr(module, MASKING_MODELS.get(module.__name__, ""))
    apply_mask = model.apply_mask

    @wraps(apply_mask)
    def apply_to_wide(self: Any, x: Any, *args: Any, **options: Any) -> Any:
        wide = x.to(self.mask_emb.dtype) if self.mask_prob > 0 else x
        return apply_mask(self, wide, *args, **options)

    model.apply_mask = apply_to_wide
    return True


def put_under_autocast(module: ModuleType) -> bool:
    """The same, for wav2vec 2.0 and those, such as data2vec, that mask with `index_put`."""
    put = module.index_put

    @wraps(put)
    def index_put(tensor: Any, indices: Any, value: Any) -> Any:
        return put(tensor, indices, value.to(tensor.dtype) if hasattr(value, "to") else value)

    vars(module)["index_put"] = index_put
    return True

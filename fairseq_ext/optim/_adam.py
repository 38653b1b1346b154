"""Adam with fairseq's numbers, whose scaling and clipping wait for the step as one factor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..compat.optimizer_name import OPTIMIZER
from ._chunks import Chunk, buffer_size, cut, in_even_parts, lent_memory
from ._kernel import AdamStep, Kernel, Operands, kernel_for
from ._stored import MOMENTS, read_state, write_state

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
unused: Any = WeakTensorKeyDictionary()
"""The parameters that no pass reads. They keep their place in a checkpoint, and nothing else."""


def refuse(what: str) -> None:
    raise ValueError(f"--optimizer {OPTIMIZER} does not work with {what}; use --optimizer adam")


def _fp32_zeros(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.float32, device=like.device)


class _Cohort(NamedTuple):
    """Parameters of one group that have all taken the same number of steps."""

    group: dict[str, Any]
    states: list[dict[str, Any]]
    wide: list[Any]
    """Those that the kernel can take as they are. Their states come first."""
    chunks: list[Chunk]

    def update(self, kernel: Kernel, scale: Tensor) -> None:
        number = self.states[0]["step"] + 1
        for state in self.states:
            state["step"] = number
        step = AdamStep(self.group, number, scale.new_full((), number), scale)
        if states := self.states[: len(self.wide)]:
            operands = Operands(
                [parameter.data for parameter in self.wide],
                [parameter.grad.contiguous() for parameter in self.wide],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
            )
            kernel(operands, step)
        for chunk in self.chunks:
            chunk.update(kernel, step)


class Adam(torch.optim.Optimizer):
    # What fairseq's wrappers ask of an optimiser.
    supports_flat_params = supports_memory_efficient_fp16 = True
    # Only on request: under --bf16, stock's wrapper would never reset the factor that it passes.
    supports_step_with_scale = False
    disable_mem_eff_fp16_loading_hack = True

    def __init__(self, parameters: Iterable[Any], **settings: Any) -> None:
        self.masters: dict[Tensor, Tensor] = {}
        self.is_flat = False
        """Whether `adam` would keep all the weights in one tensor."""
        self.factor: float | Tensor = 1.0
        """What the gradients are still to be multiplied by."""
        self.defers = False
        """Whether nothing will look at the gradients before the step."""
        self._buffers: list[Tensor] = []
        self._cohorts: list[_Cohort] = []
        self._made_for: Any = None
        super().__init__(parameters, {**settings, "amsgrad": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.masters:
            refuse("a second group of parameters in half precision")
        super().add_param_group(param_group)
        self.parameters: list[Tensor] = [x for group in self.param_groups for x in group["params"]]
        self.used = [parameter for parameter in self.parameters if parameter not in unused]
        if len({x.device for x in self.parameters}) > 1:
            refuse("a model that lies on several devices")
        if others := [x.dtype for x in self.parameters if x.dtype not in _DTYPES]:
            refuse(f"parameters in {others[0]}")
        self._shared = [x for x in self.used if "expert" not in vars(x)]
        self._made_for = None

    def keep_fp32_weights(self, is_flat: bool) -> None:
        """As under --fp16, where a parameter that has no gradient is then stepped with zeros."""
        self.masters = {x: _fp32_zeros(x).copy_(x.data) for x in self.used}
        self.is_flat, self.supports_step_with_scale = is_flat, True

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.factor, self.defers = 1.0, False
        for parameter in self.parameters:
            parameter.grad = None

    def multiply_grads(self, factor: float | Tensor) -> None:
        if self.defers:
            self.factor = self.factor * factor
        elif gradients := [x.grad.data for x in self.used if x.grad is not None]:
            factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
            torch._foreach_mul_(gradients, factor)

    def gradient_norm(self) -> Tensor:
        """An expert's gradient is its rank's own, and fairseq leaves it out."""
        shared = self.used if self.is_flat else self._shared
        gradients = [
            gradient
            for x in shared
            if (gradient := x.grad) is not None and (x.requires_grad or not self.masters)
        ]
        if not gradients:
            return torch.zeros((), dtype=torch.float32, device=self.parameters[0].device)
        gradients = in_even_parts(gradients) if gradients[0].is_cpu else gradients
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
        return torch.linalg.vector_norm(torch.stack(norms)) * abs(self.factor)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, scale: Any = 1.0) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        device = self.parameters[0].device
        scale = torch.ones((), dtype=torch.float32, device=device) * scale / self.factor
        scale, self.factor, self.defers = scale.float().reshape(()), 1.0, False
        if self._situation() != self._made_for:
            self._buffers = []
            self._cohorts = [x for group in self.param_groups for x in self._find_cohorts(group)]
            self._made_for = self._situation()
        with lent_memory(self._buffers):
            for cohort in self._cohorts:
                cohort.update(kernel_for(device), scale)
        return loss

    def _situation(self) -> Any:
        """All that the cohorts depend on. Between steps, anyone may change it."""
        situation: list[Any] = []
        for x in self.used:
            situation.append(
                x.requires_grad if self.masters else (x.grad is None, x.is_contiguous())
            )
        for state in self.state.values():
            situation += id(state), id(state.get("exp_avg")), id(state.get("exp_avg_sq"))
        for cohort in self._cohorts:
            situation.append(len({state.get("step") for state in cohort.states}))
        for group in self.param_groups:
            situation += id(group), len(group["params"]), group["amsgrad"]
        return situation

    def _find_cohorts(self, group: dict[str, Any]) -> Iterator[_Cohort]:
        """Of the parameters that take this step."""
        if group["amsgrad"]:
            refuse("amsgrad")
        cohorts: dict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for x in group["params"]:
            if x not in unused and (x.requires_grad if self.masters else x.grad is not None):
                if not (state := self.state[x]):
                    state.update(step=0, exp_avg=_fp32_zeros(x), exp_avg_sq=_fp32_zeros(x))
                for name in MOMENTS:
                    state[name] = state[name].to(x.device, torch.float32).contiguous()
                state["step"] = int(state["step"])
                wide, narrow = cohorts[state["step"]]
                is_wide = not self.masters and x.dtype is torch.float32 and x.is_contiguous()
                (wide if is_wide else narrow).append(x)
        for wide, narrow in cohorts.values():
            chunks = self._cut(narrow) if narrow else []
            yield _Cohort(group, [self.state[x] for x in (*wide, *narrow)], wide, chunks)

    def _cut(self, parameters: Sequence[Tensor]) -> list[Chunk]:
        if not self._buffers:
            like, size = parameters[0].data, buffer_size(self.used)
            count = 1 if self.masters else 2
            self._buffers = [like.new_empty(size, dtype=torch.float32) for _ in range(count)]
        chunks = cut(parameters, len(self._buffers[0]))
        return [Chunk(pieces, self.state, self.masters, self._buffers) for pieces in chunks]

    def state_dict(self) -> dict[str, Any]:
        return write_state(self.param_groups, self.state, self.is_flat)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        settings, states = read_state(state_dict, self.parameters, self.used)
        if len(settings) != len(self.param_groups):
            raise ValueError(
                f"the checkpoint's optimiser has {len(settings)} groups of parameters, and this "
                f"one has {len(self.param_groups)}; give --reset-optimizer"
            )
        self.state.clear()
        self._made_for, self._cohorts = None, []
        for group, own in zip(self.param_groups, settings, strict=True):
            group.update(own)
        for parameter, (step, *moments) in states.items():
            mean, square = (_fp32_zeros(parameter).copy_(moment) for moment in moments)
            self.state[parameter] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}

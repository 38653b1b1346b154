"""Adam with fairseq's numbers, whose scaling and clipping wait for the step as one factor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._chunks import CPU_CHUNK, Chunk, buffer_size, cut, lent_memory
from ._kernel import Kernel, Operands, Step, kernel_for
from ._stored import read_state, write_state

unused: Any = WeakTensorKeyDictionary()
"""The parameters that no pass reads. They keep their place in a checkpoint, and nothing else."""


def _fp32_zeros(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.float32, device=like.device)


class _Cohort(NamedTuple):
    """Parameters that have all taken the same number of steps."""

    states: list[dict[str, Any]]
    wide: list[Any]
    """Those that the kernel can take as they are. Their states come first."""
    chunks: list[Chunk]

    def update(self, kernel: Kernel, group: dict[str, Any], scale: Tensor) -> None:
        number = self.states[0]["step"] + 1
        for state in self.states:
            state["step"] = number
        step = Step(group, number, scale.new_full((), number), scale)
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
    supports_flat_params = supports_memory_efficient_fp16 = supports_step_with_scale = True
    disable_mem_eff_fp16_loading_hack = True

    def __init__(self, parameters: Iterable[Tensor], **settings: Any) -> None:
        super().__init__(parameters, {**settings, "amsgrad": False})
        self.parameters: list[Tensor] = self.param_groups[0]["params"]
        self.used = [parameter for parameter in self.parameters if parameter not in unused]
        self.masters: dict[Tensor, Tensor] = {}
        self.is_flat = False
        """Whether `adam` would keep all the weights in one tensor."""
        self.factor: float | Tensor = 1.0
        """What the gradients are still to be multiplied by."""
        self._shared = [x for x in self.used if "expert" not in vars(x)]
        # On the CPU a norm widens its whole input, and loses digits over millions of terms.
        self._splits_norms = any(x.is_cpu and x.numel() > CPU_CHUNK for x in self.used)
        self._buffers: list[Tensor] = []
        self._cohorts: list[_Cohort] = []
        self._situation: Any = None
        """What the cohorts were made for."""

    def keep_fp32_weights(self, is_flat: bool) -> None:
        """As under --fp16, where a parameter that has no gradient is then stepped with zeros."""
        self.masters = {x: _fp32_zeros(x).copy_(x.data) for x in self.used}
        self.is_flat = is_flat

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.factor = 1.0
        for parameter in self.parameters:
            parameter.grad = None

    def apply_factor(self) -> None:
        if isinstance(self.factor, Tensor) or self.factor != 1:
            for parameter in self.used:
                if parameter.grad is not None:
                    parameter.grad.mul_(self.factor)
        self.factor = 1.0

    def gradient_norm(self) -> Tensor:
        """An expert's gradient is its rank's own, and fairseq leaves it out."""
        shared = self.used if self.is_flat else self._shared
        gradients = [gradient for x in shared if (gradient := x.grad) is not None]
        if not gradients:
            return torch.zeros((), dtype=torch.float32, device=self.parameters[0].device)
        if self._splits_norms:
            gradients = [part for x in gradients for part in x.flatten().split(CPU_CHUNK)]
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
        return torch.linalg.vector_norm(torch.stack(norms)) * abs(self.factor)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, scale: Any = 1.0) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        device = self.parameters[0].device
        scale = torch.ones((), dtype=torch.float32, device=device) * scale / self.factor
        scale, self.factor = scale.float().reshape(()), 1.0
        situation = [] if self.masters else [(x.grad is None, x.is_contiguous()) for x in self.used]
        if situation != self._situation:
            self._buffers = []
            self._cohorts, self._situation = list(self._find_cohorts()), situation
        with lent_memory(self._buffers):
            for cohort in self._cohorts:
                cohort.update(kernel_for(device), self.param_groups[0], scale)
        return loss

    def _find_cohorts(self) -> Iterator[_Cohort]:
        """Of the parameters that take this step."""
        groups: dict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for x in self.used:
            if self.masters or x.grad is not None:
                if not (state := self.state[x]):
                    state.update(step=0, exp_avg=_fp32_zeros(x), exp_avg_sq=_fp32_zeros(x))
                wide, narrow = groups[state["step"]]
                is_wide = not self.masters and x.dtype is torch.float32 and x.is_contiguous()
                (wide if is_wide else narrow).append(x)
        for wide, narrow in groups.values():
            chunks = self._cut(narrow) if narrow else []
            yield _Cohort([self.state[x] for x in (*wide, *narrow)], wide, chunks)

    def _cut(self, parameters: Sequence[Tensor]) -> list[Chunk]:
        if not self._buffers:
            like, size = parameters[0].data, buffer_size(self.used)
            count = 1 if self.masters else 2
            self._buffers = [like.new_empty(size, dtype=torch.float32) for _ in range(count)]
        chunks = cut(parameters, len(self._buffers[0]))
        return [Chunk(pieces, self.state, self.masters, self._buffers) for pieces in chunks]

    def state_dict(self) -> dict[str, Any]:
        return write_state(self.param_groups[0], self.state, self.is_flat)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state.clear()
        self._situation, self._cohorts = None, []
        settings, states = read_state(state_dict, self.parameters, self.used)
        self.param_groups[0].update(settings)
        for parameter, (step, *moments) in states.items():
            mean, square = (_fp32_zeros(parameter).copy_(moment) for moment in moments)
            self.state[parameter] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}

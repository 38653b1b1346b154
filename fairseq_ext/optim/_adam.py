"""Adam with fairseq's numbers, whose scaling and clipping wait for the step as one factor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._chunks import CPU_CHUNK, Chunk, buffer_size, cut
from ._kernel import Operands, Step, kernel_for
from ._stored import read_state, write_state

unused: Any = WeakTensorKeyDictionary()
"""The parameters that no pass reads. They keep their place in a checkpoint, and nothing else."""


def _fp32_zeros(like: Tensor) -> Tensor:
    return torch.zeros(like.shape, dtype=torch.float32, device=like.device)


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
        self._buffers: list[Tensor] = []
        self._chunks: dict[tuple[int, ...], list[Chunk]] = {}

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
        shared = self.used if self.is_flat else (x for x in self.used if "expert" not in vars(x))
        gradients = [gradient for x in shared if (gradient := x.grad) is not None]
        if not gradients:
            return torch.zeros((), dtype=torch.float32, device=self.parameters[0].device)
        if gradients[0].is_cpu:
            # There a norm widens its whole input, and loses digits over millions of terms.
            large = [x for x in gradients if x.numel() > CPU_CHUNK]
            gradients = [x for x in gradients if x.numel() <= CPU_CHUNK]
            gradients += [part for x in large for part in x.flatten().split(CPU_CHUNK)]
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
        return torch.linalg.vector_norm(torch.stack(norms)) * abs(self.factor)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, scale: Any = 1.0) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        device = self.parameters[0].device
        scale = torch.ones((), dtype=torch.float32, device=device) * scale / self.factor
        scale, kernel, earlier = scale.float().reshape(()), kernel_for(device), self._chunks
        self.factor, self._chunks = 1.0, {}
        for number, parameters in self._count_steps().items():
            step = Step(self.param_groups[0], number, scale.new_full((), number), scale)
            wide, narrow = list[Tensor](), list[Tensor]()
            for x in parameters:
                is_wide = not self.masters and x.dtype is torch.float32 and x.is_contiguous()
                (wide if is_wide else narrow).append(x)
            if wide:
                kernel(self._in_place(wide), step)
            if narrow:
                key = tuple(map(id, narrow))
                self._chunks[key] = earlier.get(key) or self._cut(narrow)
                for chunk in self._chunks[key]:
                    chunk.update(kernel, step)
        return loss

    def _count_steps(self) -> dict[int, list[Tensor]]:
        """The parameters that take this step, by how many they have then taken."""
        groups = defaultdict(list)
        for parameter in self.used:
            if self.masters or parameter.grad is not None:
                if not (state := self.state[parameter]):
                    moments = _fp32_zeros(parameter), _fp32_zeros(parameter)
                    state.update(step=0, exp_avg=moments[0], exp_avg_sq=moments[1])
                state["step"] += 1
                groups[state["step"]].append(parameter)
        return groups

    def _in_place(self, parameters: Sequence[Any]) -> Operands:
        states = [self.state[parameter] for parameter in parameters]
        return Operands(
            [parameter.data for parameter in parameters],
            [parameter.grad.contiguous() for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
        )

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
        self._chunks = {}
        settings, states = read_state(state_dict, self.parameters, self.used)
        self.param_groups[0].update(settings)
        for parameter, (step, *moments) in states.items():
            mean, square = (_fp32_zeros(parameter).copy_(moment) for moment in moments)
            self.state[parameter] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}

"""One step of fairseq's Adam on lists of fp32 tensors."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    """Contiguous, and each with an entry for each weight. All of them are overwritten."""

    weights: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]


class AdamStep(NamedTuple):
    """The gradients are divided by `scale`. `counter` is `number` on their device."""

    group: Mapping[str, Any]
    number: int
    counter: Tensor
    scale: Tensor


Kernel = Callable[[Operands, AdamStep], None]


def fused(operands: Operands, step: AdamStep) -> None:
    group, (beta1, beta2) = step.group, step.group["betas"]
    torch._fused_adamw_(
        *operands,
        [],
        [step.counter] * len(operands.weights),
        lr=float(group["lr"]),
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        # fairseq adds eps before the bias correction, and torch after it.
        eps=group["eps"] / math.sqrt(1 - beta2**step.number),
        amsgrad=False,
        maximize=False,
        grad_scale=step.scale,
    )


def plain(operands: Operands, step: AdamStep) -> None:
    group, (beta1, beta2) = step.group, step.group["betas"]
    rate = group["lr"] * math.sqrt(1 - beta2**step.number) / (1 - beta1**step.number)
    for weight, gradient, mean, square in zip(*operands, strict=True):
        gradient.div_(step.scale)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-rate)


def _trial(kernel: Kernel, device: torch.device) -> Tensor:
    """With no random numbers, and with sizes that leave the kernel's vectors a remainder."""
    wave = torch.arange(4 * 70_001, device=device, dtype=torch.float32).sin().view(4, -1)
    wave[3].square_()
    parts = [[part.clone() for part in row.split([5, 69_996])] for row in wave]
    group = {"lr": 0.1, "betas": (0.9, 0.98), "eps": 0.01, "weight_decay": 0.1}
    step = AdamStep(group, 3, wave.new_full((), 3), wave.new_full((), 4))
    kernel(operands := Operands(*parts), step)
    return torch.cat([*operands.weights, *operands.means, *operands.squares])


@cache
def kernel_for(device: torch.device) -> Kernel:
    """The fused one, if it gives the plain formula's numbers on this device."""
    if device.type == "meta":
        return fused
    try:
        if torch.allclose(_trial(fused, device), _trial(plain, device), rtol=1e-4, atol=1e-5):
            return fused
        fault = "it gives other numbers than the formula"
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        fault = str(error).partition("\n")[0]
    warnings.warn(
        f"PyTorch's fused AdamW failed its check on {device}, so fused_adam takes plain steps, "
        f"which are slower: {fault}",
        RuntimeWarning,
        stacklevel=2,
    )
    return plain

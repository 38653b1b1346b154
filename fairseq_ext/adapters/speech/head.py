"""The check, on a first batch, that a stand-in gives the logits of the model's own method."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

CHECKED_FRAMES = 4


def is_plain_glu(glu: object) -> bool:
    kinds = list(map(type, glu.modules())) if isinstance(glu, nn.Module) else []
    return kinds == [nn.Sequential, nn.Linear, nn.GLU]


def _gradients(logits: Tensor, counted: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    upstream = torch.arange(logits.numel(), device=logits.device).view(logits.shape).cos() * counted
    how = {"allow_unused": True, "materialize_grads": True}
    return list(torch.autograd.grad(logits, inputs, upstream.to(logits.dtype), **how))


def _precision(logits: Tensor) -> float:
    """A GPU may round the operands of an fp32 product to TF32, which has the digits of fp16."""
    on_tensor_cores = logits.is_cuda and logits.dtype == torch.float32
    return torch.finfo(torch.float16 if on_tensor_cores else logits.dtype).eps


class Check:
    """While it is `fused`, the stand-in is used."""

    def __init__(self) -> None:
        self.fused, self.checked = True, False

    def give_way(self, reason: str) -> None:
        if self.fused:
            logger.warning(f"the model's head takes stock's path: {reason}")
        self.fused = False

    def compare(self, ours: Tensor, own: Tensor, temperature: float) -> None:
        """Both are logits, `[..., candidates]`. If there is a positive, it comes first."""
        tolerance = max(1e-5, 4 * _precision(own)) / float(temperature)
        agree = ours.shape == own.shape
        if agree:
            ours, own = ours.float(), own.float()
            # Rounding can hide from the model that a negative equals the positive.
            ours = ours.where(~ours.isneginf() | own.isneginf(), ours[..., :1])
            agree = torch.allclose(ours, own, rtol=0, atol=tolerance, equal_nan=True)
        if not agree:
            self.give_way("its logits are not the cosines that they are in stock fairseq")

    def compare_functions(
        self,
        ours: Callable[..., Tensor],
        own: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        temperature: float,
    ) -> None:
        """Their logits and their gradients. A method that draws random numbers is not ours."""
        devices = [inputs[0].device] * inputs[0].is_cuda
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
            leaves = [x.detach().clone().requires_grad_() for x in inputs]
            both = ours(*leaves), own(*leaves)
            self.compare(both[0].detach(), both[1].detach(), temperature)
            if self.fused:
                counted = both[0].isfinite() & both[1].isfinite()
                tolerance = max(1e-3, 32 * _precision(both[1]))
                for a, b in zip(*(_gradients(x, counted, leaves) for x in both), strict=True):
                    if (a - b).float().norm() > tolerance * a.float().norm():
                        self.give_way("its logits' gradients are not those of cosines")
        self.end()

    def end(self) -> None:
        if self.fused and not self.checked:
            logger.info("the model's head is fused: no tensor of all candidates is built")
        self.checked = True

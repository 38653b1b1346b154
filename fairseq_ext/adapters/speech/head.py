"""What both heads share: they stand in for some of a model's methods, after a check."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

CHECKED_FRAMES = 4


class SpeechHead:
    """While it is `fused`, it gives the output that the model would. This base class never is."""

    stock: ClassVar[type] = nn.Module
    methods: ClassVar[tuple[str, ...]] = ()
    """Those of `stock` on whose workings a subclass relies."""

    def __init__(self, model: Any) -> None:
        self.fused, self.checked = True, False
        if reason := self._obstacle(model):
            self._give_way(reason)

    def output(self, model: Any, run: Callable[[], Any], inputs: Mapping[str, Any]) -> Any:
        """`run()` is the model's forward pass on `inputs`, compiled if the model is."""
        raise NotImplementedError

    def _obstacle(self, model: Any) -> str | None:
        if not self.methods:
            return f"{type(model).__name__} is neither a HubertModel nor a Wav2Vec2Model"
        for name in self.methods:
            if getattr(getattr(model, name), "__func__", None) is not getattr(self.stock, name):
                return f"{type(model).__name__} has its own {name}"
        parts = [] if model.target_glu is None else list(map(type, model.target_glu.modules()))
        if parts not in ([], [nn.Sequential, nn.Linear, nn.GLU]):
            return "its target_glu is not a linear map and a GLU"
        return None

    def _give_way(self, reason: str) -> None:
        self.fused = False
        logger.warning(f"the model's head takes stock's path: {reason}")

    def compare(self, ours: Tensor, own: Tensor, temperature: float) -> None:
        """Both are logits, `[frames, candidates]`, with the positive first."""
        tolerance = max(1e-5, 4 * torch.finfo(own.dtype).eps) / temperature
        agree = ours.shape == own.shape
        if agree:
            ours, own = ours.float(), own.float()
            # Rounding can hide from the model that a negative equals the positive.
            ours = ours.where(~ours.isneginf() | own.isneginf(), ours[:, :1])
            agree = torch.allclose(ours, own, rtol=0, atol=tolerance, equal_nan=True)
        if not agree:
            self._give_way("its logits are not the cosines that they are in stock fairseq")

    def end_check(self) -> None:
        if self.fused and not self.checked:
            logger.info("the model's head is fused: no tensor of all candidates is built")
        self.checked = True

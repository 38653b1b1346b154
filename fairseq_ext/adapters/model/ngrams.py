"""Making --no-repeat-ngram-size work without fairseq's CUDA extension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class _UpToStep(nn.Module):
    """fairseq reads the latest words from the end of its buffer, which still holds padding."""

    def __init__(self, blocker: nn.Module) -> None:
        super().__init__()
        self.blocker = blocker

    def forward(
        self, tokens: Tensor, lprobs: Tensor, bsz: int, beam_size: int, step: int
    ) -> Tensor:
        return self.blocker(tokens[:, : step + 1], lprobs, bsz, beam_size, step)


def block_repeats(original: Callable[..., None], generator: Any, *args: Any, **kwargs: Any) -> None:
    """Makes --no-repeat-ngram-size work."""
    original(generator, *args, **kwargs)
    blocker = generator.repeat_ngram_blocker
    if blocker is not None and not blocker.use_extension:
        generator.repeat_ngram_blocker = _UpToStep(blocker)

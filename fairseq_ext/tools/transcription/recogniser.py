"""Greedy decoding of a recording of any length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from fairseq.data.data_utils import post_process
from torch import Tensor

from ...adapters.heads import Plan, Runner, ctc_heads
from ...adapters.model import Trained, framing
from ...compat.older import settings_of
from ...files import InputError

# Recognisers are trained on clips of up to about this length.
_WINDOW_SECONDS = 30


class Window(NamedTuple):
    samples: np.ndarray
    start: int
    stop: int | None
    """The frames from `start` to `stop` are its own. The others are their context."""


def windows(blocks: Iterable[np.ndarray], whole: int, size: int, hop: int) -> Iterator[Window]:
    """One if there are at most `whole` samples, and else overlapping ones of `size`.

    Each starts where a frame does, every `hop` samples, so their own frames join up exactly.
    """
    context = size // (6 * hop)
    own = size // hop - 2 * context
    held, start = np.zeros(0, np.float32), 0
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > whole:
            yield Window(held[:size], start, context + own)
            held, start, whole = held[own * hop :], context, size
    yield Window(held, start, None)


class Recogniser:
    """A checkpoint's model, with the audio settings and the spelling that it was trained with."""

    def __init__(self, checkpoint: Path, data: Path | None, max_seconds: float, cpu: bool) -> None:
        trained = Trained(checkpoint, data)
        task, self._model = trained.task, trained.model
        if not (hasattr(task, "blank_symbol") and getattr(settings_of(task), "fine_tuning", True)):
            raise InputError(
                f"{checkpoint} is a {type(self._model).__name__}, which was not trained with CTC "
                "on audio; give a wav2vec_ctc or hubert_ctc checkpoint"
            )
        if hasattr(self._model, "decoder"):
            raise InputError(f"{checkpoint} has a decoder; use fairseq-generate")
        self.dictionary = task.target_dictionary
        self.rate, self._normalize = task.cfg.sample_rate, task.cfg.normalize
        self.labels = task.cfg.labels if isinstance(task.cfg.labels, str) else task.cfg.labels[0]
        self.joining = getattr(trained.cfg.criterion, "post_process", None) or "letter"
        self._blank = self.dictionary.index(task.blank_symbol)
        self._runner, (self._fewest, self._hop) = Runner(task), framing(self._model)
        self._whole = int(min(max_seconds * self.rate, 2**62))
        self._size = min(self._whole, _WINDOW_SECONDS * self.rate)
        self._device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
        self._model.to(self._device)

    @torch.no_grad()
    def _best(self, samples: np.ndarray) -> Tensor:
        """Each frame's. One clip at a time, since padding would change what a group norm does."""
        if len(samples) < self._fewest:
            return torch.zeros(0, dtype=torch.long)
        source = torch.from_numpy(samples)
        source = (F.layer_norm(source, source.shape) if self._normalize else source)[None]
        source = source.to(self._device)
        net_input = {"source": source, "padding_mask": torch.zeros_like(source, dtype=torch.bool)}
        (head,) = ctc_heads(self._runner, Plan(self._model, {"net_input": net_input}))
        if not head.features.isfinite().any():
            raise InputError("the model's scores are NaN; give a checkpoint that has not diverged")
        return next(head.scores()).argmax(-1).cpu()

    def __call__(self, blocks: Iterable[np.ndarray]) -> str:
        path: list[int] = []
        for samples, start, stop in windows(blocks, self._whole, self._size, self._hop):
            best = self._best(samples)
            if stop is not None and not stop <= len(best) <= len(samples) // self._hop:
                raise InputError(
                    f"this model makes {len(best)} frames of {len(samples)} samples, so its "
                    "windows cannot be joined; raise --max-seconds"
                )
            path += best[start:stop].tolist()
        units = [x for x, _ in groupby(path) if x != self._blank]
        return post_process(self.dictionary.string(units), self.joining)

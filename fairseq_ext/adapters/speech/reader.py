"""Choosing the head for a model, once."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..model import uncompiled
from .head import SpeechHead
from .hubert import HubertHead
from .wav2vec import Wav2VecHead


class SpeechReader:
    def __init__(self) -> None:
        self._heads: WeakKeyDictionary[Any, SpeechHead] = WeakKeyDictionary()

    def __call__(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        own = uncompiled(model)
        if own not in self._heads:
            kinds = (HubertHead, Wav2VecHead, SpeechHead)
            self._heads[own] = next(x for x in kinds if isinstance(own, x.stock))(own)
        head, run = self._heads[own], partial(model, **inputs)
        return head.output(own, run, inputs) if head.fused else run()

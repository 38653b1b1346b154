"""Running a model with whichever lean head it can have."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..model import uncompiled
from .hubert import HubertHeads
from .wav2vec import Wav2VecHead


class SpeechReader:
    def __init__(self) -> None:
        self._hubert = HubertHeads()
        self._wav2vec: WeakKeyDictionary[Any, Wav2VecHead] = WeakKeyDictionary()

    def __call__(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        own, run = uncompiled(model), partial(model, **inputs)
        with self._hubert.lean(own) as is_hubert:
            if is_hubert:
                return run()
        if own not in self._wav2vec:
            self._wav2vec[own] = Wav2VecHead(own)
        head = self._wav2vec[own]
        return head.output(own, run) if head.fused else run()

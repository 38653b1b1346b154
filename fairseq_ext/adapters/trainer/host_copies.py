"""The targets as the data loader made them, so that reading them never waits for a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...functional import to_device

_KEPT = ("target", "target_lengths", "target_label")
_CHANGED = "the batch's target was changed through .data; change it without, or replace it"


class HostCopies:
    def __init__(self) -> None:
        self._originals = WeakIdKeyDictionary()

    def remember(self, loaded: Any, moved: Any) -> None:
        """`moved` is the sample `loaded`, on the device. A multilingual one has one per pair."""
        if not (isinstance(loaded, Mapping) and isinstance(moved, Mapping)):
            return
        for key in loaded.keys() & moved.keys():
            host, copy = loaded[key], moved[key]
            if key not in _KEPT or not isinstance(host, Tensor):
                self.remember(host, copy)
            elif host.is_cpu and not (copy.is_cpu or copy.is_inference()):
                self._originals[copy] = host, copy._version

    def __call__(self, tensor: Tensor) -> Tensor:
        host, version = self._originals.get(tensor, (None, None))
        if host is None or version != tensor._version or host.dtype != tensor.dtype:
            return tensor.cpu()
        # The version misses a change through `.data`. This is checked on the device, with no wait.
        same = (to_device(host, tensor.device) == tensor).all()
        torch._assert_async(same, _CHANGED)
        return host

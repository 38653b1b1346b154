"""Taking sentences out of a model's input, whose entries need not all be per sentence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...functional import to_device

_SEQUENCES = ("src_tokens", "prev_output_tokens", "source")
_OTHER_KEYS = ("src_lengths", "padding_mask", "masked_tokens")


def _select(value: Any, sentences: int, chosen: Tensor) -> Any:
    if isinstance(value, Tensor):
        per_sentence = value.dim() and len(value) == sentences
        return value[to_device(chosen, value.device)] if per_sentence else value
    if isinstance(value, Mapping):
        return {key: _select(item, sentences, chosen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) == sentences and not any(isinstance(item, Tensor) for item in value):
            return [value[index] for index in chosen.tolist()]
        return [_select(item, sentences, chosen) for item in value]
    return value


class BatchLayout:
    """Learns from the batches it sees which entries of `net_input` have a row per sentence.

    Shape alone cannot tell when the batch size equals a sequence length: a T × T attention mask
    then looks like a B × T padding mask.
    """

    def __init__(self) -> None:
        self._per_sentence = dict.fromkeys((*_SEQUENCES, *_OTHER_KEYS), True)

    def is_known(self, net_input: Mapping[str, Any], sentences: int) -> bool:
        """Whether `select` is sure to be right for this batch."""
        sequences = (net_input.get(key) for key in _SEQUENCES)
        lengths = {n for x in sequences if isinstance(x, Tensor) for n in x.shape[1:]}
        known = True
        for key, value in net_input.items():
            shapes = [x.shape for x in tree_leaves(value) if isinstance(x, Tensor) and x.dim()]
            square_mask = "mask" in key and (sentences, sentences) in shapes
            if not shapes or key in _SEQUENCES:
                continue
            if all(shape[0] != sentences for shape in shapes):
                self._per_sentence[key] = False
            elif sentences not in lengths and not square_mask:
                self._per_sentence.setdefault(key, True)
            known &= key in self._per_sentence
        return known

    def select(
        self, net_input: Mapping[str, Any], sentences: int, chosen: Tensor
    ) -> dict[str, Any]:
        """The `chosen` sentences' part of `net_input`, which is left unchanged."""
        selected = dict(net_input)
        for key, value in net_input.items():
            if key in _SEQUENCES and isinstance(value, list) and len(value) == sentences:
                # Not yet padded, as from `audio_finetuning`.
                selected[key] = [value[index] for index in chosen.tolist()]
            elif self._per_sentence.get(key, True):
                selected[key] = _select(value, sentences, chosen)
        return selected

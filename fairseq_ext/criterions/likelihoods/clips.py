"""Clips whose audio does not fit their transcript: cropped ones, and ones that are too short."""

import logging
from typing import Any

from torch import Tensor

from ...adapters.corpora import audio_of, file_name
from ...adapters.protocols import Sample, Task
from ...metrics import Sum
from .._base import Values

logger = logging.getLogger(__name__)

TOO_SHORT = Sum("too_short", optional=True)
_MOST_NAMED = 10


def refuse_unpadded_audio(task: Task) -> None:
    if getattr(getattr(task, "cfg", None), "pad_audio", True) is False:
        raise ValueError(
            "with pad_audio off, the task crops each batch's audio to its shortest clip while the "
            "transcripts stay whole; give +task.pad_audio=true (with no + if the config has that "
            "key), or --pad-audio"
        )


def _length(net_input: Sample, row: int) -> int | None:
    if "src_lengths" in net_input:
        return int(net_input["src_lengths"][row])
    padding = net_input.get("padding_mask")
    return None if padding is None else int((~padding[row]).sum())


class Clips:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._named: set[str] = set()
        self._checked: dict[str, Any] = {}

    def _splits(self) -> dict[str, Any]:
        return {split: audio_of(x) for split, x in getattr(self._task, "datasets", {}).items()}

    def refuse_cropped(self) -> None:
        """Data is loaded after the criterion is built, so each batch asks."""
        for split, audio in self._splits().items():
            if self._checked.get(split) != id(audio) and hasattr(audio, "max_sample_size"):
                if (longest := max(audio.sizes, default=0)) > audio.max_sample_size:
                    raise ValueError(
                        f"max_sample_size crops audio to {audio.max_sample_size} samples while the "
                        f"transcripts stay whole, and {split} has a clip of {longest}; leave that "
                        "setting out, or take the long clips out of the manifest"
                    )
                self._checked[split] = id(audio)

    def count_short(self, too_short: Tensor, sample: Sample, training: bool, fate: str) -> Values:
        """`too_short` is on the host. Each of the first few clips is named in one warning."""
        rows = too_short.nonzero().flatten().tolist()
        for row in rows:
            if len(self._named) < _MOST_NAMED:
                name = self._name(sample, row, training)
                if name not in self._named:
                    self._named.add(name)
                    logger.warning(
                        f"{name} has fewer frames than its transcript needs, so {fate}. The log "
                        f"counts such clips as too_short, and names the first {_MOST_NAMED}"
                    )
        return {"too_short": len(rows)} if rows else {}

    def _name(self, sample: Sample, row: int, training: bool) -> str:
        index, length = int(sample["id"][row]), _length(sample["net_input"], row)
        # A batch does not say which split it is from, but the clip's length must fit.
        splits = sorted(self._splits().items(), key=lambda x: x[0].startswith("train") != training)
        for _, audio in splits:
            sizes = getattr(audio, "sizes", ())
            if index < len(sizes) and sizes[index] == length and (name := file_name(audio, index)):
                return name
        return f"the {'training' if training else 'validation'} clip with the id {index}"

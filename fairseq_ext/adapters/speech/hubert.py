"""HuBERT's logits from one product of frames and label embeddings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from fairseq.models.hubert import HubertModel
from torch import Tensor

from ...functional import all_cosines, equal_rows, not_compiled, paired_cosines
from ..model import replaced
from .head import CHECKED_FRAMES, SpeechHead


def hubert_logits(
    x: Tensor, positives: Tensor, classes: Tensor, temperature: float, glu: Any = None
) -> Tensor:
    """`[frames, 1 + classes]`: the positive's, and each class's, -inf where it is the positive."""
    same = equal_rows(positives, classes)
    if glu is not None:
        positives, classes = glu(positives), glu(classes)
    others = all_cosines(x, classes).masked_fill_(same, -torch.inf)
    return torch.cat([paired_cosines(x, positives)[:, None], others], 1).to(x.dtype) / temperature


class HubertHead(SpeechHead):
    stock, methods = HubertModel, ("forward", "compute_nce")

    def output(self, model: Any, run: Callable[[], Any], inputs: Mapping[str, Any]) -> Any:
        own, glu = model.compute_nce, model.target_glu
        frames: list[int] = []

        def own_logits(x: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
            return own(x, glu(positives), glu(negatives)) if glu else own(x, positives, negatives)

        @not_compiled
        def compute_nce(x: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
            # `negatives` repeats a label set's embeddings for each frame. A slice of it would get
            # a gradient of that whole size, so the set is known by the order of the calls.
            sets = model.label_embs_concat.split(model.num_classes)
            classes = sets[len(frames) % len(inputs["target_list"])]
            frames.append(len(x))
            if self.fused and not self.checked:
                few = slice(CHECKED_FRAMES)
                with torch.no_grad():
                    ours = hubert_logits(x[few], positives[few], classes, model.logit_temp, glu)
                    theirs = own_logits(x[few], positives[few], negatives[:, few])
                self.compare(ours, theirs, model.logit_temp)
            if not self.fused:
                return own_logits(x, positives, negatives)
            return hubert_logits(x, positives, classes, model.logit_temp, glu)

        # The model would apply its GLU to every repeat. An empty tuple tells it that it has none.
        with replaced(model, compute_nce=compute_nce, target_glu=()):
            output = run()
        if any(frames):
            self.end_check()
        return output

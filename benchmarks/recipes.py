"""fairseq's own recipes, on the batches of its dummy tasks, which need no data."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

FOREIGN = f"--user-dir {shlex.quote(str(Path(__file__).parent / 'foreign'))}"
_SMOOTHED = "label_smoothed_cross_entropy"


def _widths(sides: str, dim: int, ffn: int, heads: int) -> str:
    return " ".join(
        f"--{side}-embed-dim {dim} --{side}-ffn-embed-dim {ffn} --{side}-attention-heads {heads}"
        for side in sides.split()
    )


class Recipe(NamedTuple):
    task: str
    model: str
    words: int
    sentences: int
    length: int
    stock: str = _SMOOTHED
    fused: str = f"fused_{_SMOOTHED}"
    sides: str = "encoder decoder"

    def flags(self, fused: bool, optimizer: str) -> str:
        # These tasks add the special symbols, and `dummy_mt` one more token.
        words = self.words - 4 - (self.task == "dummy_masked_lm")
        length = f"--tokens-per-sample {self.length}"
        if self.task == "dummy_mt":
            length = f"--src-len {self.length - 1} --tgt-len {self.length - 1}"
        return (
            f"--task {self.task} --dict-size {words} {length} --batch-size {self.sentences} "
            f"--dataset-size {1000 * self.sentences} --required-batch-size-multiple 1 {self.model} "
            f"--criterion {self.fused if fused else self.stock} --optimizer {optimizer} "
            "--adam-betas '(0.9, 0.98)' --fp16 --fp16-init-scale 1"
        )

    def tiny(self) -> Recipe:
        """The same calls, on tensors whose arithmetic takes next to no time."""
        model = f"{self.model} {_widths(self.sides, 8, 16, 2)}"
        return self._replace(model=model, words=40, sentences=2, length=4)

    def shallow(self) -> Recipe:
        layers = " ".join(f"--{side}-layers 1" for side in self.sides.split())
        return self._replace(model=f"{self.model} {layers}")


_IWSLT = (
    "--arch transformer_iwslt_de_en --share-decoder-input-output-embed --dropout 0.3 "
    "--weight-decay 1e-4 --label-smoothing 0.1"
)
_WMT = "--arch transformer_wmt_en_de_big --share-all-embeddings --label-smoothing 0.1"
_NLLB = (
    f"--arch transformer {_widths('encoder decoder', 1024, 4096, 16)} --share-all-embeddings "
    "--encoder-layers 12 --decoder-layers 12 --encoder-normalize-before --decoder-normalize-before "
    "--attention-dropout 0.1 --label-smoothing 0.1"
)
_ROBERTA = "--arch roberta_base --weight-decay 0.01"
_GPT = "--arch transformer_lm_gpt --share-decoder-input-output-embed --weight-decay 0.01"

RECIPES = {
    "IWSLT": Recipe("dummy_mt", _IWSLT, 6632, 152, 27),
    "WMT big": Recipe("dummy_mt", _WMT, 32768, 112, 32),
    "RoBERTa base": Recipe(
        "dummy_masked_lm", _ROBERTA, 50265, 16, 512, "masked_lm", "fused_masked_lm", "encoder"
    ),
    "GPT": Recipe(
        "dummy_lm", _GPT, 50264, 8, 512, "cross_entropy", "fused_cross_entropy", "decoder"
    ),
    "NLLB-600M, 1,024 tokens": Recipe("dummy_mt", _NLLB, 256206, 32, 32),
    "NLLB-600M, 4,096 tokens": Recipe("dummy_mt", _NLLB, 256206, 128, 32),
    "R3F on WMT big": Recipe(
        "dummy_mt", _WMT, 32768, 112, 32, f"plain_r3f {FOREIGN}", f"{_SMOOTHED}_r3f"
    ),
}

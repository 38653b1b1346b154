"""A Hugging Face tokeniser as fairseq's dictionary and BPE files, with the same token ids."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from ...files.manifest import HUGGING_FACE_FILE

_SENTENCEPIECE_FILE = "sentencepiece.bpe.model"


def write_vocabulary(tokeniser: Any, size: int, folder: Path, final: Path) -> list[str]:
    """Returns the flags with which fairseq tokenises alike, once `folder` has become `final`."""
    state = json.loads(tokeniser.backend_tokenizer.to_str())
    model = state["model"]
    if model["type"] == "Unigram":
        # Else a text that spells out "<pad>" would become padding. SentencePiece never does that.
        for index in (0, 1, 2):
            model["vocab"][index][1] = -1e4
    (folder / HUGGING_FACE_FILE).write_text(json.dumps(state))
    known = {index: token for token, index in tokeniser.get_vocab().items()}
    tokens = [known.get(index, f"madeupword{index}") for index in range(size)]
    # As in fairseq's own models, the dictionary's words are BPE ids, or SentencePiece's pieces.
    if model["type"] == "BPE":
        symbols = [str(index) for index in range(size)]
        ids = {token: index for index, token in enumerate(tokens)}
        (folder / "encoder.json").write_text(json.dumps(ids))
        merges = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
        text = "\n".join(["#version: 0.2", *merges, ""])
        (folder / "vocab.bpe").write_text(text, encoding="utf-8")
        flags = ["--bpe", "gpt2", "--gpt2-encoder-json", final / "encoder.json"]
        flags += ["--gpt2-vocab-bpe", final / "vocab.bpe"]
    else:
        symbols = [x if x.split() == [x] else f"madeupword{i}" for i, x in enumerate(tokens)]
        flags, source = [], Path(getattr(tokeniser, "vocab_file", None) or "")
        if source.suffix == ".model" and source.is_file():
            shutil.copyfile(source, folder / _SENTENCEPIECE_FILE)
            flags = ["--bpe", "sentencepiece", "--sentencepiece-model", final / _SENTENCEPIECE_FILE]
    # Most tasks add <mask> if it is absent. bart-large-cnn has no embedding for it, but the last
    # one is spare.
    symbols[min(tokeniser.mask_token_id, size - 1)] = "<mask>"
    lines = "".join(f"{symbol} 1\n" for symbol in symbols[4:])
    (folder / "dict.txt").write_text(lines, encoding="utf-8")
    return list(map(str, flags))

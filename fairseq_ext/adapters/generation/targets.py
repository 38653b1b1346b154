"""The tokens around a target's words, which differ between tasks and between languages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..model import uncompiled


class Reference(NamedTuple):
    """mBART starts and ends with its language's tag, and others with `</s>`."""

    start: int
    tokens: list[int]
    """With its prefix and its last token."""


def dictionary_of(model: Any, task: Any) -> Any:
    """Under `multilingual_translation`, each pair's model may have its own."""
    own = getattr(getattr(uncompiled(model), "decoder", None), "dictionary", None)
    return task.target_dictionary if own is None else own


def tag_length(task: Any) -> int:
    """1 if each target opens with its language's tag, which a search is given; else 0."""
    if hasattr(task, "data_manager"):
        args = task.args
        return int(bool(args.langtoks["main"][1]) and not args.lang_tok_replacing_bos_eos)
    return int(bool(getattr(getattr(task, "data_cfg", None), "prepend_tgt_lang_tag", False)))


def start_tokens(sample: Mapping[str, Any], pad: int) -> Tensor:
    """`[B]`, what the decoder is given first. Targets may be padded on the left."""
    given = sample["net_input"]["prev_output_tokens"]
    return given.gather(1, (given != pad).byte().argmax(1, keepdim=True)).squeeze(1)


def references_of(sample: Mapping[str, Any], pad: int) -> list[Reference]:
    rows = zip(start_tokens(sample, pad).tolist(), sample["target"].tolist(), strict=True)
    return [Reference(start, [token for token in row if token != pad]) for start, row in rows]

"""The tokens around a target's words, which differ between tasks and between languages."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..model import uncompiled

# As in fairseq's multilingual tasks, mBART, speech to text, Johnson et al., OPUS-MT and NLLB.
_CODE = r"([a-z]{2,3}(?:[_-][A-Za-z]+)?)"
_TAG = re.compile(
    rf"__{_CODE}__|\[([a-z]{{2}}_[A-Z]{{2}})\]|<lang:(.+)>|<2{_CODE}>|>>{_CODE}<<"
    r"|([a-z]{3}_[A-Z][a-z]{3})"
)


class Reference(NamedTuple):
    """mBART starts and ends with its language's tag, and others with `</s>`."""

    start: int
    tokens: list[int]
    """With its prefix and its last token."""
    id: int | None = None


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


def tagged_language(symbol: str) -> str | None:
    """`zh` for `__zh__`; None for a word."""
    match = _TAG.fullmatch(symbol)
    return match and match[match.lastindex or 0]


def start_tokens(sample: Mapping[str, Any], pad: int) -> Tensor:
    """`[B]`, what the decoder is given first. Targets may be padded on the left."""
    given = sample["net_input"]["prev_output_tokens"]
    return given.gather(1, (given != pad).byte().argmax(1, keepdim=True)).squeeze(1)


def references_of(sample: Mapping[str, Any], pad: int) -> list[Reference]:
    starts, targets = start_tokens(sample, pad).tolist(), sample["target"].tolist()
    ids = sample["id"].tolist() if isinstance(sample.get("id"), Tensor) else []
    return [
        Reference(start, [token for token in row if token != pad], ids[n] if n < len(ids) else None)
        for n, (start, row) in enumerate(zip(starts, targets, strict=True))
    ]

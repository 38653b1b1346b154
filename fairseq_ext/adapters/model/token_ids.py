"""From a Hugging Face tokeniser's ids to those of the dictionary that a model was trained with."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ...files import InputError

_MADE_UP = ("madeupword", "<mask>")


def _gpt2_numbers(bpe: dict[str, Any]) -> dict[str, int]:
    """GPT-2 numbers its single characters in order, and then its merges."""
    merged = ["".join(pair.split() if isinstance(pair, str) else pair) for pair in bpe["merges"]]
    tokens = [*sorted(token for token in bpe["vocab"] if len(token) == 1), *merged]
    return {token: number for number, token in enumerate(tokens)}


def _bpe_numbers(
    tokeniser: Any, vocabulary: dict[str, int], dictionary: Any, bpe_cfg: Any
) -> dict[str, int] | None:
    """By which numbers the dictionary's words stand for tokens, if that can be shown."""
    encoder = getattr(bpe_cfg, "gpt2_encoder_json", None)
    if encoder and Path(encoder).is_file():
        named = json.loads(Path(encoder).read_bytes())
        return named if all(x in vocabulary or x.startswith(_MADE_UP) for x in named) else None
    if all(word == str(index) for index, word in enumerate(dictionary.symbols) if word.isdecimal()):
        return vocabulary
    # The last two may have given way to <mask>.
    if all(str(number) in dictionary for number in range(4, len(vocabulary) - 2)):
        return vocabulary
    # In fairseq's own RoBERTa and BART they are GPT-2's, in the order of Hugging Face's ids.
    model = json.loads(tokeniser.to_str())["model"]
    numbers = _gpt2_numbers(model) if model["type"] == "BPE" else {}
    found = (dictionary.index(str(n)) == vocabulary.get(token) for token, n in numbers.items())
    return numbers if numbers and all(found) else None


def dictionary_ids(tokeniser: Any, dictionary: Any, bpe_cfg: Any) -> list[int] | None:
    """The dictionary's index for each id of a `tokenizers.Tokenizer`; None if they are the same."""
    vocabulary: dict[str, int] = tokeniser.get_vocab()
    words = [x for x in dictionary.symbols[dictionary.nspecial :] if not x.startswith(_MADE_UP)]
    names: dict[str, Any] | None = None
    if all(word.isdecimal() for word in words):
        names = _bpe_numbers(tokeniser, vocabulary, dictionary, bpe_cfg)
    elif vocabulary.keys() >= set(words):
        names = {token: token for token in vocabulary}
    if names is None:
        raise InputError(
            f"the model's dictionary (which starts {' '.join(words[:5])}) is not made of this "
            "tokeniser's tokens or ids; give the --pretrained folder that encoded its training data"
        )
    found = {
        number: dictionary.indices[name]
        for token, number in vocabulary.items()
        if number >= dictionary.nspecial and (name := str(names.get(token))) in dictionary
    }
    if all(number == index for number, index in found.items() if dictionary[index] != "<mask>"):
        return None
    if (mask := vocabulary.get("<mask>")) is not None:
        found[mask] = dictionary.index("<mask>")
    specials = range(dictionary.nspecial)
    return [
        *specials,
        *(found.get(n, dictionary.unk()) for n in range(len(specials), len(vocabulary))),
    ]

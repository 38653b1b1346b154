"""Opening the Hugging Face tokeniser that `import-hf` and `prepare` leave in a folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...files import MISSING_EXTRA, InputError
from ...files.manifest import HUGGING_FACE_FILE


def read_tokeniser(folder: Path, vocab_size: int) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError(MISSING_EXTRA) from None
    path = folder / HUGGING_FACE_FILE
    try:
        tokeniser = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"cannot read {path} ({error}); `fairseq-ext import-hf` makes it"
        ) from None
    # bart-large-cnn has no embedding for <mask>, which no text is turned into.
    if tokeniser.get_vocab_size() > vocab_size + (tokeniser.token_to_id("<mask>") == vocab_size):
        raise InputError(
            f"{path} has {tokeniser.get_vocab_size()} tokens but the dictionary has {vocab_size}; "
            "give the folder that this model was fine-tuned from"
        )
    return tokeniser

"""A Hugging Face tokeniser that gives a text the ids that it had in training."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ...adapters.model import Trained
from ...files import InputError
from ...files.manifest import HUGGING_FACE_FILE
from ..classification.tokenisers import WORD_RULES
from ..files.tokeniser import read_tokeniser
from .transfer import import_transformers

_SPECIALS = ("bos_token", "pad_token", "eos_token", "unk_token")
# The words of `prepare`, in the dialect of Hugging Face's regular expressions.
_WORD = (
    r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}"
    r"&&[^\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|\S"
)
_FINAL_SIGMA = r"(?<=\p{Cased})Σ(?!\p{Cased})"


def _word_level(dictionary: Any, rule: str) -> Any:
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    backend = Tokenizer(models.WordLevel(dict(dictionary.indices), dictionary.unk_word))
    # Python's `lower` knows the final sigma, and theirs does not.
    sigma = normalizers.Replace(Regex(_FINAL_SIGMA), "ς")
    steps = [normalizers.NFKC(), sigma, normalizers.Lowercase()]
    steps += [normalizers.Replace(old, new) for old, new in WORD_RULES[rule].items()]
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    return backend


def _cleaning_as_cells_are(backend: Any) -> Any:
    swaps = {"\r\n": "\n", "\r": "\n", "\N{NO-BREAK SPACE}": " "}
    steps: list[Any] = [
        *({"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in swaps.items()),
        {"type": "NFC"},
        {"type": "Strip", "strip_left": True, "strip_right": True},
    ]
    state = json.loads(backend.to_str())
    steps += [state["normalizer"]] if state["normalizer"] else []
    state["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return backend.from_str(json.dumps(state))


def find_backend(trained: Trained, manifest: dict[str, Any], pretrained: Path | None) -> Any:
    dictionary = trained.task.source_dictionary
    if manifest.get("tokeniser") in WORD_RULES:
        return _word_level(dictionary, manifest["tokeniser"])
    for folder in (trained.data, pretrained):
        if folder and (folder / HUGGING_FACE_FILE).is_file():
            return read_tokeniser(folder, len(dictionary))
    raise InputError(
        f"{trained.data} records no tokeniser; run `fairseq-ext import-hf` on the base model, and "
        "give that folder as --pretrained"
    )


def build_tokeniser(
    backend: Any, manifest: dict[str, Any], openers: tuple[int | None, int | None], max_length: int
) -> Any:
    """`openers` are the tokens that the task puts before the first text, and before the second."""
    transformers = import_transformers()
    from tokenizers import processors

    if manifest:
        backend = _cleaning_as_cells_are(backend)
    names = [backend.id_to_token(index) for index in range(len(_SPECIALS))]
    first, second = ([] if token is None else [backend.id_to_token(token)] for token in openers)
    single = [*first, "$A", names[2]]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *second, "$B", names[2]],
        special_tokens=[(name, backend.token_to_id(name)) for name in {*names, *first, *second}],
    )
    mask = {"mask_token": "<mask>"} if backend.token_to_id("<mask>") is not None else {}
    # The generic class, because a family's own rebuilds the tokeniser without these changes.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        # `prepare` reads "<pad>" in a text as the characters that it is made of.
        split_special_tokens=bool(manifest),
        **dict(zip(_SPECIALS, names, strict=True)),
        **mask,
    )


def save_tokeniser(tokeniser: Any, folder: Path) -> None:
    tokeniser.save_pretrained(folder)
    # transformers 5 writes a name for this class that version 4 does not know.
    path = folder / "tokenizer_config.json"
    config = {**json.loads(path.read_bytes()), "tokenizer_class": "PreTrainedTokenizerFast"}
    path.write_text(json.dumps(config, indent=2) + "\n")

"""The task's own search on a validation batch, which may mix languages."""

from __future__ import annotations

import copy
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from fairseq.data.data_utils import collate_tokens
from fairseq.dataclass.configs import GenerationConfig

from ..batches import BatchLayout
from .suitability import generating
from .targets import Reference, dictionary_of


def _for_language(task: Any, pair: str | None, tag: int) -> Any:
    """A multilingual task generates only the language of its --target-lang."""
    if not hasattr(task, "lang_pairs"):
        return task
    if hasattr(task, "data_manager"):
        spec, manager = task.args.langtoks["main"][1], task.data_manager
        tagged = (
            x for x in task.lang_pairs if manager.get_decoder_langtok(_sides(x)[1], spec) == tag
        )
        pair = next(tagged, None)
    own = copy.copy(task)
    own.args, own.training = copy.copy(task.args), False
    own.args.source_lang, own.args.target_lang = _sides(pair or task.lang_pairs[0])
    # Or that language's tag alone would be taken out of every row.
    own.args.keep_inference_langtok = True
    return own


def _sides(pair: str) -> list[str]:
    return pair.rpartition(":")[2].split("-")


def best_targets(
    task: Any,
    model: Any,
    sample: Mapping[str, Any],
    references: Mapping[int, Reference],
    settings: Mapping[str, Any],
    *,
    prefix: int,
    pair: str | None,
    layout: BatchLayout,
) -> dict[int, list[int]]:
    """For the rows of `references`. `settings` are those of `fairseq-generate`."""
    found, sentences, dictionary = {}, len(sample["target"]), dictionary_of(model, task)
    # A search starts every row with the same token.
    for start in {reference.start for reference in references.values()}:
        rows = [row for row, reference in references.items() if reference.start == start]
        chosen = torch.tensor(rows, device="cpu")
        batch = {key: sample[key] for key in ("id", "target") if key in sample}
        batch = layout.select(batch, sentences, chosen)
        batch["net_input"] = layout.select(sample["net_input"], sentences, chosen)
        given = collate_tokens(
            [torch.tensor(references[x].tokens[:prefix]) for x in rows], dictionary.pad()
        )
        given = given.to(sample["target"]) if prefix else None
        args = Namespace(**{**vars(GenerationConfig()), **settings, "prefix_size": prefix})
        if getattr(getattr(task, "data_cfg", None), "prepend_bos_and_append_tgt_lang_tag", False):
            args.eos_token = dictionary[start]
        own = _for_language(task, pair, start)
        with generating(model):
            generator = own.build_generator([model], args)
            results = own.inference_step(generator, [model], batch, prefix_tokens=given)
        stripped = getattr(generator, "symbols_to_strip_from_output", ())
        for row, best in zip(rows, results, strict=True):
            tokens = best[0]["tokens"].tolist() if best else []
            found[row] = tokens[:prefix] + [x for x in tokens[prefix:] if x not in stripped]
    return found

"""Fine-tuned wav2vec 2.0 and HuBERT models, and their checkpoints."""

from __future__ import annotations

import logging
from typing import Any

import torch
from fairseq.data import Dictionary
from omegaconf import OmegaConf
from torch import nn

from ...compat.older import class_if_any

logger = logging.getLogger(__name__)

HubertModel = class_if_any("fairseq.models.hubert.HubertModel")
_CTC_ROWS = ("w2v_encoder.proj.weight", "w2v_encoder.proj.bias")
_DECODER_ROWS = ("decoder.embed_tokens.weight", "decoder.embed_out")


def framing(model: nn.Module) -> tuple[int, int]:
    """How many samples the convolutions at the front need for a frame, and for each further one."""
    width, hop = 1, 1
    for name, conv in model.named_modules():
        if isinstance(conv, nn.Conv1d) and "feature_extractor" in name:
            width, hop = width + (conv.kernel_size[0] - 1) * hop, hop * conv.stride[0]
    return width, hop


def match_units(state: dict[str, Any], task: Any) -> bool:
    """Put a checkpoint's rows in the order of the task's dictionary. Returns whether it did."""
    then, weights = (state.get("task_state") or {}).get("target_dictionary"), state["model"]
    names = _DECODER_ROWS if _DECODER_ROWS[0] in weights else _CTC_ROWS
    if then is None or names[0] not in weights or len(weights[names[0]]) != len(then):
        return False
    now = getattr(getattr(task, "target_dictionary", None), "symbols", then.symbols)
    if now == then.symbols:
        return False
    places = [then.indices.get(unit, len(then)) for unit in now]
    for name in weights.keys() & names:
        # Not of the special symbols, whose rows are trained never to win or, the blank's, mostly.
        mean = weights[name][then.nspecial :].mean(0, keepdim=True)
        weights[name] = torch.cat([weights[name], mean])[places]
    new = [unit for unit in now if unit not in then.indices]
    logger.info(
        f"the checkpoint has another dictionary: {len(now) - len(new)} units keep their trained "
        f"rows, and {len(new)} new ones start from the mean row {' '.join(new[:20])}".rstrip()
    )
    return True


def store_hubert_encoder(state: dict[str, Any], model: Any) -> None:
    """So that the checkpoint of a fine-tuned HuBERT loads without its `w2v_path`."""
    encoder = getattr(getattr(model, "w2v_encoder", None), "w2v_model", None)
    settings = getattr(getattr(model, "cfg", None), "w2v_args", None)
    if not (isinstance(encoder, HubertModel) and OmegaConf.is_config(settings)):
        return
    own = state["cfg"]["model"]
    stored = OmegaConf.to_container(settings, resolve=True, enum_to_str=True)
    parts = {"w2v_args": {**stored, "criterion": None, "lr_scheduler": None}}
    state["cfg"]["model"] = (
        {**own, **parts} if isinstance(own, dict) else type(own)(**vars(own) | parts)
    )
    # The encoder is built from its pre-training dictionaries, of which it reads only the sizes.
    dictionaries = [Dictionary() for _ in getattr(encoder, "num_classes", ())]
    for dictionary, size in zip(dictionaries, getattr(encoder, "num_classes", ()), strict=True):
        for number in range(size - len(dictionary)):
            dictionary.add_symbol(str(number))
    state["task_state"] = {**state["task_state"], "dictionaries": dictionaries}

"""A Hugging Face wav2vec 2.0 or HuBERT, pre-trained or with a CTC head, as a fairseq checkpoint.

Hugging Face normalises audio with an epsilon of 1e-7 and fairseq with 1e-5, so the two differ
near silence.
"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import torch
from fairseq import tasks
from omegaconf import OmegaConf

from ...compat.older import ctc_task
from ...files import InputError
from .families import ACTIVATIONS, EXTRACTORS, FAMILIES, QUANTISER, Family
from .importing import load_weights, loading, parsed_config, save_checkpoint
from .speech_transfer import check_speech, parameter_pairs
from .transfer import import_transformers

logger = logging.getLogger(__name__)

# What fairseq's models are, in Hugging Face's terms.
_FIXED = {
    "feat_extract_activation": "gelu",
    "layer_norm_eps": 1e-5,
    "feat_proj_layer_norm": True,
    "conv_pos_batch_norm": False,
    "add_adapter": False,
    "adapter_attn_dim": None,
}
# The bias of a class that fairseq's dictionary has and the model does not. It fits fp16.
_NEVER = -1e4
_HUBERT = "--task hubert_pretraining --labels ['ltr']"
_MASK = "masked_spec_embed"


def _load(name: str, config: Any) -> tuple[Any, Any, Any]:
    transformers, kinds = import_transformers(), " ".join(config.architectures or ())
    kind = next((f"For{kind}" for kind in ("CTC", "PreTraining") if kind in kinds), "")
    how = {"trust_remote_code": False}
    with loading(name):
        audio = transformers.AutoFeatureExtractor.from_pretrained(name, **how)
        tokeniser = kind == "ForCTC" and transformers.AutoTokenizer.from_pretrained(name, **how)
        model, missing = load_weights(getattr(transformers, f"AutoModel{kind}"), name)
    if lacking := [key for key in missing if not key.endswith(_MASK)]:
        raise InputError(
            f"{name} lacks {len(lacking)} of the model's weights, such as {lacking[0]}"
        )
    if missing or not hasattr(model.base_model, _MASK):
        logger.warning(f"{name} has no embedding for masked frames, so the imported one is random")
        setattr(model.base_model, _MASK, None)
    return model, audio, tokeniser


def _check_settings(name: str, config: Any) -> None:
    fixed = {**_FIXED, **({} if config.hidden_act in ACTIVATIONS else {"hidden_act": "gelu"})}
    for key, value in fixed.items():
        if getattr(config, key, value) != value:
            raise InputError(f"{name} has {key} {getattr(config, key)}, and fairseq needs {value}")
    if config.conv_dim[-1] == config.hidden_size:
        raise InputError(
            f"{name} projects its features from {config.hidden_size} to the same width, where "
            "fairseq has no projection"
        )


def _units(name: str, tokeniser: Any, config: Any) -> tuple[list[str], dict[int, int]]:
    """The dictionary's own symbols, and for its indices the rows of Hugging Face's head."""
    if type(tokeniser).__name__ != "Wav2Vec2CTCTokenizer":
        raise InputError(f"{name} has a {type(tokeniser).__name__}; only letters can be imported")
    tokens = {row: x for x, row in tokeniser.get_vocab().items() if row < config.vocab_size}
    # Hugging Face's blank is its padding token. fairseq's is <s>, so the next gives way to <pad>.
    specials = [getattr(tokeniser, f"{kind}_token_id") for kind in ("pad", "bos", "eos", "unk")]
    if specials[0] not in tokens:
        raise InputError(f"{name} has no padding token among its classes, and so no blank")
    rows = {i: row for i, row in enumerate(specials) if row in tokens and row not in specials[:i]}
    symbols: list[str] = []
    for row in sorted(set(range(config.vocab_size)).difference(specials)):
        token = tokens.get(row, f"madeupword{row}")
        token = "|" if token == str(tokeniser.word_delimiter_token) or token.isspace() else token
        rows[4 + len(symbols)] = row
        symbols.append(token.lower() if tokeniser.do_lower_case else token)
    taken = {"<s>", "<pad>", "</s>", "<unk>"}
    for symbol in symbols:
        if symbol in taken or symbol.split() != [symbol]:
            raise InputError(
                f"{name} has the token {symbol!r} twice or with a space, and fairseq's dictionary "
                "cannot hold that"
            )
        taken.add(symbol)
    return symbols, rows


def _pretraining_config(folder: Path, theirs: Any, family: Family, audio: dict[str, Any]) -> Any:
    config, quantised = theirs.config, hasattr(theirs, "quantizer")
    names = {**family.sizes, **family.dropouts, **(QUANTISER if quantised else {})}
    convolutions = zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
    model = {
        **{ours: getattr(config, their_name) for their_name, ours in names.items()},
        "activation_fn": ACTIVATIONS[config.hidden_act],
        "extractor_mode": EXTRACTORS[config.feat_extract_norm],
        "conv_feature_layers": str([tuple(map(int, layer)) for layer in convolutions]),
    }
    if config.model_type == "hubert":
        # Its pre-training head is not published, so it has no labels.
        flags = f"{_HUBERT} --arch hubert --criterion hubert --label-rate 50"
        return parsed_config(folder, flags, model=model, task={**audio, "labels": []})
    flags = "--task audio_pretraining --arch wav2vec2 --criterion wav2vec --infonce"
    return parsed_config(folder, flags, model={**model, "quantize_targets": quantised}, task=audio)


def _ctc_config(folder: Path, encoder: Any, config: Any, audio: dict[str, Any]) -> Any:
    if config.model_type == "hubert":
        flags = f"{_HUBERT} --arch hubert_ctc --fine-tuning --single-target --pad-audio"
    else:
        flags = f"--task {ctc_task()} --labels ltr --arch wav2vec_ctc"
    stored = OmegaConf.to_container(encoder, resolve=True, enum_to_str=True)
    model = {"w2v_args": stored, "w2v_path": "model.pt", "final_dropout": config.final_dropout}
    model.update(normalize=audio["normalize"], data=encoder.task.data)
    return parsed_config(folder, f"{flags} --criterion ctc", model=model, task=audio)


@torch.no_grad()
def import_speech(name: str, config: Any, folder: Path, final: Path) -> None:
    """Into `folder`, which will become `final`."""
    _check_settings(name, config)
    (theirs, features, tokeniser), family = _load(name, config), FAMILIES[config.model_type]
    audio = {"sample_rate": features.sampling_rate, "normalize": features.do_normalize}
    cfg, rows = _pretraining_config(folder, theirs, family, audio), dict[int, int]()
    if tokeniser:
        symbols, rows = _units(name, tokeniser, config)
        (folder / "dict.ltr.txt").write_text("".join(f"{x} 1\n" for x in symbols), encoding="utf-8")
        cfg.task.data = str(final)
        cfg = _ctc_config(folder, cfg, config, audio)
    task = tasks.setup_task(cfg.task)
    # What the source lacks stays as it is drawn here, so every import of it must draw the same.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        ours = task.build_model(cfg.model)
    for source, target in parameter_pairs(family, theirs, ours):
        target.copy_(source)
    if rows:
        head = ours.w2v_encoder.proj
        for own, given, absent in zip(
            head.parameters(), theirs.lm_head.parameters(), (0, _NEVER), strict=True
        ):
            own.fill_(absent)[list(rows)] = given[list(rows.values())]
    check_speech(theirs, ours, rows, name)
    cfg.task.data = str(final)
    criterion = "CtcCriterion" if rows else f"{config.model_type.rstrip('2').title()}Criterion"
    save_checkpoint(folder, cfg, ours, criterion, task_state=getattr(task, "state_dict", dict)())

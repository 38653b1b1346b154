"""A Hugging Face model as a fairseq checkpoint; a text model with dictionary and tokeniser."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from ...files import InputError
from ...files.manifest import write_manifest
from ..commands import check_data_folder
from ..files.atomic import atomic_folder
from .families import ACTIVATIONS, BART, FAMILIES, SPEECH, Family
from .importing import load_weights, loading, save_checkpoint
from .speech_import import import_speech
from .transfer import check_agreement, copy_weights, import_transformers
from .vocabulary import write_vocabulary

logger = logging.getLogger(__name__)

# What fairseq's models are, in Hugging Face's terms.
_FIXED = {
    "pad_token_id": 1,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "normalize_before": False,
    "add_final_layer_norm": False,
}
_FIXED_IN_BART = {"tie_word_embeddings": True, "decoder_start_token_id": 2}


def _load(name: str) -> tuple[Any, Any]:
    transformers = import_transformers()
    with loading(name):
        tokeniser = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, missing = load_weights(transformers.AutoModelForMaskedLM, name)
    if body := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
        raise InputError(f"{name} lacks {len(body)} of the model's weights, such as {body[0]}")
    if any(key.startswith("lm_head.") for key in missing):
        logger.warning(f"{name} has no language-model head, so the imported one is untrained")
    return model, tokeniser


def _check_tokeniser(name: str, tokeniser: Any, embeddings: int) -> None:
    specials = [getattr(tokeniser, f"{kind}_token_id") for kind in ("bos", "pad", "eos", "unk")]
    if specials != [0, 1, 2, 3]:
        raise InputError(
            f"fairseq needs <s>, <pad>, </s> and <unk> to have ids 0 to 3; {name} has {specials}"
        )
    mask = tokeniser.mask_token_id
    if mask is None or not 5 < len(tokeniser) <= embeddings + (mask == embeddings):
        raise InputError(
            f"{name} has a tokeniser of {len(tokeniser)} tokens for {embeddings} embeddings, or "
            "one without <mask>; save the model's own tokeniser beside it"
        )


def _check_settings(name: str, model: Any, family: Family) -> None:
    """Refuse what fairseq cannot run."""
    config, activation = model.config, getattr(model.config, family.activation)
    for key, value in {**_FIXED, **(_FIXED_IN_BART if family is BART else {})}.items():
        if getattr(config, key, value) != value:
            raise InputError(f"{name} has {key} {getattr(config, key)}, and fairseq needs {value}")
    if activation not in ACTIVATIONS:
        raise InputError(
            f"{name} has {family.activation} {activation}; fairseq has {', '.join(ACTIVATIONS)}"
        )
    if family is BART:
        if model.final_logits_bias.any():
            raise InputError(f"{name} has a final_logits_bias, and fairseq's BART has none")
        return
    if activation == "relu":
        logger.warning(
            f"{name} has hidden_act relu, which fairseq also uses in the language-model head, "
            "where Hugging Face uses gelu. Train that head before you use it; classifiers do not"
        )


def _architecture(config: Any, family: Family, positions: int) -> list[str]:
    names = {**family.sizes, **family.dropouts}
    settings = {ours: getattr(config, theirs) for theirs, ours in names.items()}
    settings["activation_fn"] = ACTIVATIONS[getattr(config, family.activation)]
    if family is BART:
        # The two differ only in this, for which there is no flag.
        flags = ["--arch", "mbart_base" if config.scale_embedding else "bart_base"]
        settings.update(max_source_positions=positions, max_target_positions=positions)
    else:
        flags = [
            "--arch",
            "roberta",
            *([] if config.tie_word_embeddings else ["--untie-weights-roberta"]),
        ]
    for key, value in settings.items():
        flags += [] if value is None else [f"--{key.replace('_', '-')}", str(value)]
    return flags


def _import_text(name: str, folder: Path, output: Path) -> None:
    theirs, tokeniser = _load(name)
    config, family = theirs.config, FAMILIES[theirs.config.model_type]
    _check_tokeniser(name, tokeniser, config.vocab_size)
    _check_settings(name, theirs, family)
    # RoBERTa's count includes the two rows that fairseq keeps for padding.
    positions = config.max_position_embeddings - 2 * (family is not BART)
    architecture = _architecture(config, family, positions)
    task = ["denoising"] if family is BART else ["masked_lm", "--criterion", "masked_lm"]
    flags = [str(folder), "--task", *task, "--tokens-per-sample", str(positions), *architecture]
    flags += write_vocabulary(tokeniser, config.vocab_size, folder, output)
    args = options.parse_args_and_arch(options.get_training_parser(), flags)
    cfg = convert_namespace_to_omegaconf(args)
    ours = tasks.setup_task(cfg.task).build_model(cfg.model)
    copy_weights(theirs, ours, family.pairs(ours))
    if family is not BART:
        # fairseq has no token types. RoBERTa only uses the first, which is a constant offset.
        offset = theirs.roberta.embeddings.token_type_embeddings.weight.data[0]
        ours.encoder.sentence_encoder.embed_positions.weight.data += offset
    check_agreement(ours, theirs, name)
    cfg.task.data = cfg.model.data = str(output)
    save_checkpoint(folder, cfg, ours, "MaskedLmLoss")
    write_manifest(
        folder,
        "pretrained",
        source=name,
        family=config.model_type,
        architecture=architecture,
        max_positions=positions,
    )


def import_hf(name: str, output: Path) -> Family:
    check_data_folder(output)
    output, transformers = output.resolve(), import_transformers()
    with atomic_folder(output) as folder:
        with loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if (family := FAMILIES.get(config.model_type)) is None:
            raise InputError(
                f"{name} is a {config.model_type} model; only {', '.join(FAMILIES)} can be imported"
            )
        if family is SPEECH:
            import_speech(name, config, folder, output)
        else:
            _import_text(name, folder, output)
    return family

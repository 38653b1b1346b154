"""A fairseq wav2vec 2.0 or HuBERT, pre-trained or with a CTC head, as a Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model
from omegaconf import OmegaConf

from ...adapters.model import Trained
from ...compat.older import class_if_any
from ...files import InputError
from .families import ACTIVATIONS, EXTRACTORS, FAMILIES, QUANTISER
from .speech_transfer import check_speech, encoder_of, parameter_pairs
from .transfer import import_transformers

HubertConfig = class_if_any("fairseq.models.hubert.HubertConfig")
HubertModel = class_if_any("fairseq.models.hubert.HubertModel")
# What Hugging Face's models are, in fairseq's terms.
_FIXED = {
    "layer_type": "transformer",
    "pos_conv_depth": 1,
    "quantize_input": False,
    "crop_seq_to_multiple": 1,
    "blank_weight": 0,
    "post_process": "letter",
}


def is_speech(model: Any) -> bool:
    return isinstance(encoder_of(model), Wav2Vec2Model | HubertModel)


def _our_settings(trained: Trained, model_type: str) -> dict[str, Any]:
    """The encoder's, with today's default for each that an older checkpoint lacks."""
    stored, own = trained.cfg.model, getattr(trained.model, "cfg", None)
    fine_tuning = {}
    if hasattr(trained.model, "w2v_encoder"):
        stored = own.w2v_args.model  # type: ignore[union-attr]
        fine_tuning["blank_weight"] = getattr(own, "blank_weight", None) or 0
        fine_tuning["post_process"] = getattr(trained.cfg.criterion, "post_process", "letter")
    defaults = vars(HubertConfig() if model_type == "hubert" else Wav2Vec2Config())
    given = OmegaConf.to_container(stored) if OmegaConf.is_config(stored) else vars(stored)
    settings = {**defaults, **given, **fine_tuning}
    return {key: getattr(value, "value", value) for key, value in settings.items()}


def _their_settings(trained: Trained, model_type: str, quantised: bool) -> dict[str, Any]:
    ours, family = _our_settings(trained, model_type), FAMILIES[model_type]
    activations = {own: theirs for theirs, own in ACTIVATIONS.items()}
    fixed = {
        **_FIXED,
        **({} if ours["activation_fn"] in activations else {"activation_fn": "gelu"}),
    }
    for key, value in fixed.items():
        if ours.get(key) not in (value, None):
            raise InputError(
                f"{trained.path} has {key} {ours[key]}, and Hugging Face's model needs {value}"
            )
    ours["final_dim"] = ours["final_dim"] or ours["encoder_embed_dim"]
    ours["latent_dim"] = ours.get("latent_dim") or ours["final_dim"]
    names = {**family.sizes, **family.dropouts, **(QUANTISER if quantised else {})}
    layers = [layer[0] for layer in encoder_of(trained.model).feature_extractor.conv_layers]
    return {
        **{theirs: ours[own] for theirs, own in names.items()},
        "hidden_act": activations[ours["activation_fn"]],
        "feat_extract_norm": {own: x for x, own in EXTRACTORS.items()}[ours["extractor_mode"]],
        "conv_dim": [layer.out_channels for layer in layers],
        "conv_kernel": [layer.kernel_size[0] for layer in layers],
        "conv_stride": [layer.stride[0] for layer in layers],
    }


def _tokeniser(symbols: list[str], folder: Path) -> Any:
    # Hugging Face takes its padding token for the blank.
    tokens = ["<pad>", "<s>", *symbols[2:]]
    text = json.dumps({token: row for row, token in enumerate(tokens)})
    (folder / "vocab.json").write_text(text)
    return import_transformers().Wav2Vec2CTCTokenizer(
        str(folder / "vocab.json"), clean_up_tokenization_spaces=False
    )


@torch.no_grad()
def export_speech(trained: Trained, folder: Path) -> None:
    transformers, ours, task = import_transformers(), trained.model, trained.task
    encoder, ctc = encoder_of(ours), hasattr(ours, "w2v_encoder")
    model_type = "hubert" if isinstance(encoder, HubertModel) else "wav2vec2"
    quantiser = getattr(encoder, "quantizer", None)
    # Any other pre-training head has no counterpart, and the encoder goes without it.
    quantised = isinstance(getattr(quantiser, "weight_proj", None), torch.nn.Linear)
    quantised = quantised and not encoder.target_glu
    settings, rows = _their_settings(trained, model_type, quantised), {}
    if ctc:
        rows = {row: row for row in range(len(task.target_dictionary))}
        settings.update(vocab_size=len(rows), final_dropout=ours.w2v_encoder.final_dropout.p)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    kind = "ForCTC" if ctc else "ForPreTraining" if quantised else ""
    theirs = getattr(transformers, f"AutoModel{kind}").from_config(config)
    # Unless fairseq has this projection too, it must change nothing.
    projection = theirs.base_model.feature_projection.projection
    torch.nn.init.eye_(projection.weight)
    projection.bias.zero_()
    for target, source in parameter_pairs(FAMILIES[model_type], theirs, ours):
        target.copy_(source)
    if ctc:
        theirs.lm_head.load_state_dict(ours.w2v_encoder.proj.state_dict())
    check_speech(theirs, ours, rows, trained.path)
    theirs.save_pretrained(folder)
    features = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=task.cfg.sample_rate,
        do_normalize=task.cfg.normalize,
        return_attention_mask=config.feat_extract_norm == "layer",
    )
    features.save_pretrained(folder)
    if ctc:
        _tokeniser(task.target_dictionary.symbols, folder).save_pretrained(folder)

"""A fairseq checkpoint as a Hugging Face folder: safetensors, config and tokeniser."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from fairseq.models.bart import BARTModel
from fairseq.models.roberta import RobertaModel

from ...adapters.model import Trained, class_names
from ...compat.older import settings_of
from ...files import InputError
from ...files.manifest import read_manifest
from ..classification.tokenisers import WORD_RULES
from ..files.atomic import atomic_folder
from .export_tokeniser import build_tokeniser, find_backend, save_tokeniser
from .families import ACTIVATIONS, BART, ROBERTA, Family
from .speech_export import export_speech, is_speech
from .transfer import check_agreement, copy_weights, fairseq_logits, import_transformers

logger = logging.getLogger(__name__)

# What Hugging Face's models are, in fairseq's terms.
_FIXED = {
    "encoder_normalize_before": False,
    "decoder_normalize_before": False,
    "encoder_learned_pos": True,
    "decoder_learned_pos": True,
    "layernorm_embedding": True,
    "no_token_positional_embeddings": False,
    "adaptive_softmax_cutoff": None,
}


def _settings(trained: Trained, family: Family, head: str | None) -> dict[str, Any]:
    """Hugging Face's config, but for the labels."""
    model, args = trained.model, trained.model.args
    fixed: dict[str, Any] = {**_FIXED, **({"pooler_activation_fn": "tanh"} if head else {})}
    if family is BART:
        fixed.update(share_all_embeddings=True, max_target_positions=args.max_source_positions)
    else:
        fixed.update(no_scale_embedding=True)
    activations = {ours: theirs for theirs, ours in ACTIVATIONS.items()}
    if str(args.activation_fn) not in activations:
        fixed.update(activation_fn=" or ".join(activations))
    for key, value in fixed.items():
        if (own := getattr(args, key, None)) not in (value, None):
            raise InputError(
                f"{trained.path} has {key} {own}, and Hugging Face's model needs {value}"
            )
    settings = {theirs: getattr(args, ours) for theirs, ours in family.sizes.items()}
    settings |= {theirs: getattr(args, ours, 0) or 0.0 for theirs, ours in family.dropouts.items()}
    settings[family.activation] = activations[str(args.activation_fn)]
    encoder = model.encoder if family is BART else model.encoder.sentence_encoder
    rows = len(encoder.embed_positions.weight)
    if family is BART:
        settings.update(max_position_embeddings=rows - 2, scale_embedding=encoder.embed_scale != 1)
    else:
        tied = model.encoder.lm_head.weight is encoder.embed_tokens.weight
        settings.update(max_position_embeddings=rows, tie_word_embeddings=tied)
        settings.update(layer_norm_eps=1e-5, type_vocab_size=1)
    return {**settings, "vocab_size": len(encoder.embed_tokens.weight)}


def _labels(task: Any) -> dict[str, Any]:
    if settings_of(task).regression_target:
        return {"num_labels": settings_of(task).num_classes, "problem_type": "regression"}
    names = class_names(task)
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": "single_label_classification",
    }


def _renumber(trained: Trained, ids: list[int]) -> int:
    """Put this copy of the model's rows in the tokeniser's order. Returns how many there are."""
    size = len(trained.task.source_dictionary)
    rows = ids + sorted(set(range(size)).difference(ids))
    if len(rows) > size and trained.classification_head is None:
        raise InputError(
            f"the dictionary in {trained.data} lacks {len(rows) - size} of the tokeniser's tokens, "
            "so only a classifier can be exported; give the --pretrained folder that encoded it"
        )
    by_word = ("embed_tokens.weight", "output_projection.weight", "lm_head.weight", "lm_head.bias")
    for name, parameter in trained.model.named_parameters():
        if name.endswith(by_word):
            parameter.data = parameter.data[rows]
    return len(rows)


def export_hf(
    checkpoint: Path, output: Path, *, data: Path | None = None, pretrained: Path | None = None
) -> None:
    transformers = import_transformers()
    with atomic_folder(output) as folder:
        trained = Trained(checkpoint, data)
        if is_speech(trained.model):
            export_speech(trained, folder)
            return
        ours, task, head = trained.model, trained.task, trained.classification_head
        if not isinstance(ours, RobertaModel | BARTModel):
            raise InputError(
                f"{checkpoint} is a {type(ours).__name__}; only RoBERTa, XLM-R, BART, wav2vec "
                "2.0 and HuBERT can be exported"
            )
        family = BART if isinstance(ours, BARTModel) else ROBERTA
        settings = {**_settings(trained, family, head), **(_labels(task) if head else {})}
        manifest = read_manifest(trained.data, "data") or read_manifest(trained.data, "seq2seq")
        if head:
            cfg = settings_of(task)
            openers, limit = (cfg.init_token, cfg.separator_token), cfg.max_positions
        else:
            # fairseq's own summarisation recipe has no <s>.
            stock = hasattr(task, "src_dict") and not manifest
            openers = (None if stock else 0, 2)
            limit = settings["max_position_embeddings"] - 2 * (family is ROBERTA)
        backend = find_backend(trained, manifest, pretrained)
        if manifest.get("tokeniser") not in WORD_RULES and (ids := trained.ids_for(backend)):
            settings["vocab_size"] = _renumber(trained, ids)
        tokeniser = build_tokeniser(backend, manifest, openers, limit)
        pieces = type(tokeniser.backend_tokenizer.model).__name__ == "Unigram"
        model_type = "bart" if family is BART else "xlm-roberta" if pieces else "roberta"
        kind = "SequenceClassification" if head else "MaskedLM"
        config = transformers.AutoConfig.for_model(model_type, **settings)
        theirs = getattr(transformers, f"AutoModelFor{kind}").from_config(config)

        fairseq_logits(ours, config.vocab_size, head)  # so that a spectral norm sets its weight
        copy_weights(ours, theirs, (pair[::-1] for pair in family.pairs(ours, head)))
        if family is ROBERTA:
            theirs.roberta.embeddings.token_type_embeddings.weight.data.zero_()
        check_agreement(ours, theirs, checkpoint, head)
        if family is ROBERTA and not head and config.hidden_act == "relu":
            logger.warning(
                f"{checkpoint} uses relu in its language-model head, which Hugging Face's cannot; "
                "the export has the encoder alone"
            )
            theirs = theirs.roberta
        if family is BART and not head:
            # fairseq's search has five beams, and ends once as many hypotheses have.
            search = {"num_beams": 5, "early_stopping": True, "max_length": limit}
            generation = {**search, **manifest.get("generation", {})}
            theirs.generation_config.update(forced_bos_token_id=openers[0], **generation)
        theirs.save_pretrained(folder)
        save_tokeniser(tokeniser, folder)

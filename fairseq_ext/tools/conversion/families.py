"""What Hugging Face and fairseq each call the parts of a model, for import and export alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_accurate", "relu": "relu"}


@dataclass(frozen=True)
class Family:
    """In each mapping, Hugging Face's name comes first."""

    sizes: Mapping[str, str]
    dropouts: Mapping[str, str]
    activation: str
    modules: Mapping[str, str]
    stacks: Mapping[tuple[str, str], Mapping[str, str]]
    """The parts of a layer, by the names of the list of layers."""
    language_head: Mapping[str, str] = field(default_factory=dict)
    classifier: str = ""

    def pairs(self, ours: Any, head: str | None = None) -> Iterator[tuple[str, str]]:
        """The modules of `ours`, a fairseq model, with its classification `head` or LM head."""
        yield from self.modules.items()
        for (their_stack, our_stack), parts in self.stacks.items():
            for layer in range(len(ours.get_submodule(our_stack))):
                for their_part, our_part in parts.items():
                    yield f"{their_stack}.{layer}.{their_part}", f"{our_stack}.{layer}.{our_part}"
        if head is None:
            yield from self.language_head.items()
        else:
            for part in ("dense", "out_proj"):
                yield f"{self.classifier}.{part}", f"classification_heads.{head}.{part}"


_ENCODER = "encoder.sentence_encoder"
ROBERTA = Family(
    sizes={
        "num_hidden_layers": "encoder_layers",
        "hidden_size": "encoder_embed_dim",
        "intermediate_size": "encoder_ffn_embed_dim",
        "num_attention_heads": "encoder_attention_heads",
    },
    dropouts={
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "pooler_dropout",
    },
    activation="hidden_act",
    modules={
        "roberta.embeddings.word_embeddings": f"{_ENCODER}.embed_tokens",
        "roberta.embeddings.position_embeddings": f"{_ENCODER}.embed_positions",
        "roberta.embeddings.LayerNorm": f"{_ENCODER}.layernorm_embedding",
    },
    stacks={
        ("roberta.encoder.layer", f"{_ENCODER}.layers"): {
            "attention.self.query": "self_attn.q_proj",
            "attention.self.key": "self_attn.k_proj",
            "attention.self.value": "self_attn.v_proj",
            "attention.output.dense": "self_attn.out_proj",
            "attention.output.LayerNorm": "self_attn_layer_norm",
            "intermediate.dense": "fc1",
            "output.dense": "fc2",
            "output.LayerNorm": "final_layer_norm",
        }
    },
    language_head={
        "lm_head.dense": "encoder.lm_head.dense",
        "lm_head.layer_norm": "encoder.lm_head.layer_norm",
        "lm_head.decoder": "encoder.lm_head",
    },
    classifier="classifier",
)


def _bart_layer(*attentions: str) -> dict[str, str]:
    parts = ["fc1", "fc2", "final_layer_norm"]
    for attention in attentions:
        parts += [f"{attention}.{x}_proj" for x in ("q", "k", "v", "out")]
        parts += [f"{attention}_layer_norm"]
    return {part: part for part in parts}


_SIDES = ("encoder", "decoder")
BART = Family(
    sizes={
        "d_model": "encoder_embed_dim",
        **{f"{side}_layers": f"{side}_layers" for side in _SIDES},
        **{f"{side}_ffn_dim": f"{side}_ffn_embed_dim" for side in _SIDES},
        **{f"{side}_attention_heads": f"{side}_attention_heads" for side in _SIDES},
    },
    dropouts={
        **{name: name for name in ("dropout", "attention_dropout", "activation_dropout")},
        **{f"{side}_layerdrop": f"{side}_layerdrop" for side in _SIDES},
        "classifier_dropout": "pooler_dropout",
    },
    activation="activation_function",
    modules={
        f"model.{side}.{part}": f"{side}.{part}"
        for side in _SIDES
        for part in ("embed_tokens", "embed_positions", "layernorm_embedding")
    },
    stacks={
        ("model.encoder.layers", "encoder.layers"): _bart_layer("self_attn"),
        ("model.decoder.layers", "decoder.layers"): _bart_layer("self_attn", "encoder_attn"),
    },
    language_head={"lm_head": "decoder.output_projection"},
    classifier="classification_head",
)

# The encoder alone, under any head. HuBERT's is the same.
SPEECH = Family(
    sizes={
        **ROBERTA.sizes,
        "conv_bias": "conv_bias",
        "num_conv_pos_embeddings": "conv_pos",
        "num_conv_pos_embedding_groups": "conv_pos_groups",
        "do_stable_layer_norm": "layer_norm_first",
    },
    dropouts={
        "hidden_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "activation_dropout",
        "feat_proj_dropout": "dropout_input",
        "layerdrop": "encoder_layerdrop",
        "mask_time_prob": "mask_prob",
        "mask_time_length": "mask_length",
        "mask_feature_prob": "mask_channel_prob",
        "mask_feature_length": "mask_channel_length",
    },
    activation="hidden_act",
    modules={
        "feature_projection.layer_norm": "layer_norm",
        "feature_projection.projection": "post_extract_proj",
        # Its bias, and then the weight norm's magnitude and direction.
        "encoder.pos_conv_embed.conv": "encoder.pos_conv.0",
        "encoder.layer_norm": "encoder.layer_norm",
    },
    stacks={
        ("feature_extractor.conv_layers", "feature_extractor.conv_layers"): {"conv": "0"},
        ("encoder.layers", "encoder.layers"): {
            **{f"attention.{x}_proj": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
            "layer_norm": "self_attn_layer_norm",
            "feed_forward.intermediate_dense": "fc1",
            "feed_forward.output_dense": "fc2",
            "final_layer_norm": "final_layer_norm",
        },
    },
)
EXTRACTORS = {"group": "default", "layer": "layer_norm"}
# wav2vec 2.0's pre-training head.
PRETRAINING_HEAD = {
    "quantizer.weight_proj": "quantizer.weight_proj",
    "project_q": "project_q",
    "project_hid": "final_proj",
}
QUANTISER = {
    "num_codevectors_per_group": "latent_vars",
    "num_codevector_groups": "latent_groups",
    "codevector_dim": "latent_dim",
    "proj_codevector_dim": "final_dim",
    "num_negatives": "num_negatives",
    "contrastive_logits_temperature": "logit_temp",
    "feat_quantizer_dropout": "dropout_features",
}

# By Hugging Face's `model_type`. XLM-R is RoBERTa with another tokeniser.
FAMILIES = {
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "bart": BART,
    "wav2vec2": SPEECH,
    "hubert": SPEECH,
}

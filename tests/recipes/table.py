"""fairseq's recipes with tiny models, in the order of docs/recipes.md."""

from pathlib import Path
from typing import NamedTuple

from fairseq_ext.compat.speech import examples_folder
from tests.support.commands import DECODER, ENCODER, ON_MAIN, TRANSFORMER
from tests.support.models import LANGUAGE_MODEL, MASKED_LM, MULTILINGUAL, PAIRS, SPEECH
from tests.support.tables import CLASSIFIER

EXAMPLES = examples_folder()


class Recipe(NamedTuple):
    """`flags` are those of fairseq-train or, with a `config` of fairseq's, changes to that."""

    data: str
    criterion: str
    flags: str | dict
    task: str
    """What fairseq-validate and fairseq-generate must be told."""
    generate: str | None = None
    config: str | None = None
    user_dir: Path | None = None


SMOOTHED, R3F = "fused_label_smoothed_cross_entropy", "label_smoothed_cross_entropy_r3f"
BART = f"--arch bart_base {ENCODER} {DECODER}"
NOISE = "--mask 0.3 --mask-length span-poisson --replace-length 1 --sample-break-mode eos"
MBART = "--task translation_from_pretrained_bart --langs src,tgt -s src -t tgt"
SIZES = {"embed_dim": 16, "ffn_embed_dim": 16, "layers": 2, "attention_heads": 2}
WAV2VEC = {
    "task": {"min_sample_size": 1000},
    "model": {
        **{f"encoder_{key}": size for key, size in SIZES.items()},
        "conv_feature_layers": "[(8, 10, 5)] + [(8, 3, 2)] * 4 + [(8, 2, 2)] * 2",
        "mask_length": 3,
    },
}
FINE_TUNING = {
    "dataset": {"valid_subset": "valid", "validate_after_updates": 0},
    "model": {"w2v_path": "{wav2vec}", "mask_length": 3, "mask_channel_length": 2},
}
SEQ2SEQ = {
    **FINE_TUNING,
    "task": {"autoregressive": True, "eval_wer": True, "eval_wer_config": {"max_len_b": 4}},
    "criterion": {},
    "model": {
        **FINE_TUNING["model"],
        **{f"decoder_{key}": size for key, size in SIZES.items()},
        "_name": "wav2vec_seq2seq",
        # The main branch's decoder takes any encoder to be 512 wide.
        **({"decoder_embed_dim": 512} if ON_MAIN else {"encoder_embed_dim": 16}),
        "freeze_finetune_updates": 0,
    },
}
FINE_TUNED = "--task audio_finetuning --labels ltr"
LEVENSHTEIN = "--task translation_lev --noise random_mask"


def with_model(changes, **model):
    return {**changes, "model": {**changes["model"], **model}}


RECIPES = {
    "Translation": Recipe("pairs", SMOOTHED, TRANSFORMER, "--task translation", ""),
    **{
        f"`{task}`": Recipe(
            "multi", R3F, MULTILINGUAL[task], f"--task {task} {PAIRS} {told}", "-s src -t tgt"
        )
        for task, told in (
            ("multilingual_translation", ""),
            ("translation_multi_simple_epoch", "--langs src,tgt,alt --decoder-langtok"),
        )
    },
    "mBART fine-tuning": Recipe(
        "pairs", SMOOTHED, f"{MBART} --arch mbart_base {ENCODER} {DECODER}", MBART, ""
    ),
    "BART denoising": Recipe(
        "lm", "fused_cross_entropy", f"--task denoising {BART} {NOISE}", "--task denoising"
    ),
    "Multilingual denoising": Recipe(
        "languages",
        "fused_cross_entropy",
        f"--task multilingual_denoising {BART} {NOISE} --add-lang-token",
        "--task multilingual_denoising",
    ),
    "Pointer generator": Recipe(
        "pairs",
        R3F,
        f"--arch transformer_pointer_generator {ENCODER} {DECODER} --alignment-layer 0 "
        "--alignment-heads 1 --source-position-markers 2 --share-all-embeddings",
        "--task translation",
        "",
        user_dir=EXAMPLES / "pointer_generator/pointer_generator_src",
    ),
    "Language modelling": Recipe(
        "lm",
        "fused_cross_entropy",
        LANGUAGE_MODEL,
        "--task language_modeling",
        "--gen-subset valid --sample-break-mode eos",
    ),
    "Masked LM": Recipe("lm", "fused_masked_lm", MASKED_LM, "--task masked_lm"),
    "GLUE, with R4F's head": Recipe(
        "labelled",
        "sentence_prediction_r3f",
        f"{CLASSIFIER} --num-classes 3 --spectral-norm-classification-head",
        "--task sentence_prediction --criterion sentence_prediction_r3f",
    ),
    "Speech to text": Recipe(
        "speech", SMOOTHED, SPEECH, "--task speech_to_text", "--gen-subset valid"
    ),
    "wav2vec 2.0": Recipe(
        "audio",
        "fused_wav2vec",
        with_model(WAV2VEC, final_dim=8, latent_vars=4, num_negatives=2),
        "--task audio_pretraining",
        config="wav2vec/config/pretraining/wav2vec2_base_librispeech",
    ),
    "HuBERT": Recipe(
        "audio",
        "fused_hubert",
        {
            **with_model(WAV2VEC, final_dim=8, label_rate=50),
            "task": {"min_sample_size": 1000, "label_dir": "{audio}", "labels": ["km"]},
        },
        "--task hubert_pretraining --labels '[\"km\"]' --label-dir {audio} --label-rate 50",
        config="hubert/config/pretrain/hubert_base_librispeech",
    ),
    "data2vec, speech": Recipe(
        "audio",
        "weighted_model_loss",
        with_model(WAV2VEC, average_top_k_layers=2),
        "--task audio_pretraining",
        config="data2vec/config/audio/pretraining/base_librispeech",
        user_dir=EXAMPLES / "data2vec",
    ),
    "data2vec, text": Recipe(
        "lm",
        "weighted_model_loss",
        {
            "task": {"sample_break_mode": "eos", "mask_multiple_length": 1},
            "model": {"average_top_k_layers": 2, "transformer": {"encoder": SIZES}},
        },
        "--task masked_lm",
        config="data2vec/config/text/pretraining/base",
        user_dir=EXAMPLES / "data2vec",
    ),
    "wav2vec 2.0 with CTC": Recipe(
        "audio", "fused_ctc", FINE_TUNING, FINE_TUNED, config="wav2vec/config/finetuning/base_10m"
    ),
    "HuBERT with CTC": Recipe(
        "audio",
        "fused_ctc",
        {
            **with_model(FINE_TUNING, w2v_path="{hubert}"),
            "task": {"label_dir": "{audio}", "pad_audio": True},
        },
        "--task hubert_pretraining --labels '[\"ltr\"]' --fine-tuning --single-target --pad-audio",
        config="hubert/config/finetune/base_10h",
    ),
    "wav2vec 2.0 with a decoder": Recipe(
        "audio",
        SMOOTHED,
        SEQ2SEQ,
        FINE_TUNED,
        "--scoring wer",
        config="wav2vec/config/finetuning/base_10m",
    ),
    "Non-autoregressive (CMLM)": Recipe(
        "pairs",
        "fused_nat_loss",
        f"{LEVENSHTEIN} --arch cmlm_transformer {ENCODER} {DECODER} --apply-bert-init",
        LEVENSHTEIN,
        "--iter-decode-max-iter 2",
    ),
}

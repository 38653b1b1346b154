"""What became of each finding in fairseq 0.12.2: a verdict, and a pattern for the lines."""

KNOWN = [
    (
        "repaired: numpy-aliases",
        r"(data_utils|language_pair_dataset|token_block_dataset|dynamic_crf_layer)\.py"
        r'.*(`np\.|attribute "(int|float|compat)"|"interpolation")',
    ),
    ("repaired: numpy-offsets", r"/indexed_dataset\.py.*narrow"),
    ("repaired: mbart-task, whole-words", r'(pretrained_bart|tasks/masked_lm)\.py.*"args"'),
    ("repaired: speech-bleu", r'audio_finetuning\.py.*"compute_bleu"'),
    ("repaired: score-sentences", r'score\.py.*"Scorer"'),
    ("in docs/recipes.md: extensions that the release is built without", r'"lib(nat|base)|_cuda"'),
    (
        "in docs/recipes.md: broken in itself, or by a library that is gone",
        r"plasma_utils|pipeline_parallel|nonautoregressive_ensembles"
        r"|frm_text_to_speech_dataset|block_pair_dataset",
    ),
    (
        "sound: a branch for another version of a library, or an optional one",
        r'is_primitive_type|"flags"|"tokenizers"|tasks/translation\.py.*"compute_bleu"'
        r'|raw_audio_dataset\.py.*"pyarrow"',
    ),
    (
        "sound: it exists, though the type checker cannot see it",
        r'"(Byte|Double)Tensor"|"libbleu"|"axis"|"StrEnum"|"rindex"|"n_ctx"|s2t_wav_transformer',
    ),
    (
        "sound: Python's integers or tensors, or sums over one example",
        r"(multi_modality_dataset|raw_audio_dataset|text_to_speech_dataset|concat_dataset"
        r"|bucket_pad_length_dataset|concat_sentences_dataset|language_pair_dataset"
        r"|sampled_multi_dataset|sampling_method|transformer_ulm|wav2vec/utils"
        r"|multilingual_language_modeling)\.py.*narrow",
    ),
]

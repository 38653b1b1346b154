"""The fault that each repair mends, in the line that `fairseq-ext doctor` prints for it."""

# These last for a whole run, so one that began without them goes on without them.
LASTING = {
    "amp-unscaling": "--amp divides the gradients by the loss scale twice",
    "stale-loader": "the loader keeps the first epoch's masks or order",
    "stale-crops": "random_crop takes the same crops in every epoch",
    "long-lines": "the size of a line of over 65,535 tokens wraps around",
    "last-batch": "a last batch is dropped unless its size is a round number",
}
OF_ONE_RANK = {
    "legacy-ddp-recovery": "a rank sends no more gradients once a batch has failed",
    "fp16-recovery": "a rank whose batch has failed ignores the others' gradients",
    "amp-recovery": "a rank steps although another's shard has overflowed",
}
# docs/compatibility.md lists these, and a job that meets one says so in its log.
CHANGING_NUMBERS = {
    **LASTING,
    "racing-masks": "two threads draw from one random stream",
    "remainder-resume": "a resumed epoch ends early under --skip-remainder-batch",
    "numpy-offsets": "offsets past 2 GiB wrap around",
    "torchrun-variables": "each of torchrun's ranks trains alone",
    "fp16-on-cpu": "--fp16 --cpu never updates the model",
    **OF_ONE_RANK,
}
FAULTS = {
    **CHANGING_NUMBERS,
    # Newer versions of Python, torch and other libraries.
    "dataclass-defaults": "fairseq and Hydra do not import on Python 3.11 and later",
    "typing-io": "Hydra imports typing.io, which Python 3.13 has removed",
    "optional-types": "fairseq does not import on Python 3.14",
    "forked-workers": "loader workers start slowly on Python 3.14 and in spawned ranks",
    "torch-script": "fairseq needs torch.jit.script, which torch 2.16 has removed",
    "torch-version": "no encoder can be built on a torch version such as 2.8.0a0",
    "numpy-aliases": "fairseq uses names that NumPy has removed, such as np.float",
    "better-transformer": 'generation fails with "Mask Type should be defined"',
    "audio-without-sox": "speech to text reads no audio file on torchaudio 2.9 and later",
    "speech-bleu": "--eval-bleu fails on sacrebleu 2, for speech or in an older fairseq",
    "score-sacrebleu": "fairseq-score --sacrebleu fails on sacrebleu 2",
    "score-sentences": "fairseq-score --sentence-bleu fails",
    # Older copies of fairseq.
    "older-collections": "an older fairseq fails to import collections.Collection",
    "older-numpy": "an older fairseq uses np.float as it is imported",
    "older-user-dir": "an older fairseq refuses a --user-dir that is already imported",
    "older-wav2vec": "an older fairseq's wav2vec 2.0 fails in the backward pass",
    # Checkpoints.
    "safe-checkpoints": "no checkpoint loads on torch 2.6 and later",
    "atomic-checkpoints": "a job that is killed while saving can destroy checkpoint_last.pt",
    "async-checkpoints": "--write-checkpoints-asynchronously corrupts every file",
    "fresh-criterion": "--finetune-from-model fails if the criterion has new parameters",
    "older-tasks": "a checkpoint does not load if its task has an unknown setting",
    "lost-flags": "a checkpoint does not validate once a term's flag is gone",
    "spectral-heads": "a model with --spectral-norm-classification-head does not load",
    "data2vec-text": "a data2vec_text model does not load",
    "fine-tuned-w2v-path": "a fine-tuned checkpoint cannot serve as w2v_path",
    # Data, tasks and models.
    "prefetch-at-exit": "a finished run can abort with code 134",
    "cached-data": "--dataset-impl cached fails with a KeyError",
    "whole-words": "--task masked_lm fails with --mask-whole-words",
    "default-upsampling": "translation cannot load train1 without --upsample-primary",
    "plain-bpes": "--bpe bytes and --bpe characters cannot be chosen",
    "mbart-task": "translation_from_pretrained_bart fails with an AttributeError",
    "denoising-flags": "the denoising task and BART both add --max-source-positions",
    "wav2vec-seq2seq": "wav2vec_seq2seq is given a list for its decoder's input",
    "empty-masks": "a very low mask_channel_prob ends in an IndexError",
    "kenlm-decoder": "--wer-kenlm-model cannot import its decoder",
    "hubert-ctc": "hubert_ctc cannot be built on fairseq's main branch",
    "nan-detector": "a NaN gradient ends in StopIteration, and no layer is named",
    # Several ranks, and half precision.
    "local-rank": "fairseq refuses the --local-rank of torch.distributed.launch",
    "ddp-on-cpu": "pytorch_ddp fails with --cpu",
    "ddp-unused-copies": "pytorch_ddp waits for gradients of weights that are never used",
    "gather-on-cpu": "fairseq-validate on several ranks needs CUDA",
    "empty-validation": "fairseq-validate fails when one rank runs out of batches",
    "amp-masking": "HuBERT fails under --amp as it masks its frames",
    "amp-index-put": "wav2vec 2.0 fails under --amp as it masks its frames",
    "bf16-without-tpu": "--bf16 turns on TPU mode even without torch_xla",
    "sharded-fp16": "--memory-efficient-fp16 fails under fully_sharded",
    "overflow-on-cpu": "without a GPU, the first fp16 overflow ends the run",
    # Hydra.
    "hydra-plugins": "Hydra cannot find its plugins on Python 3.12 and later",
    "hydra-help": "Hydra 1.3 cannot build its parser on Python 3.14",
    "hydra-errors": "Hydra hides every error behind one of its own",
    "hydra-legacy-models": "under Hydra, a transformer fails at its first checkpoint",
    "hydra-bare-names": "criterion._name cannot override a config's bare criterion name",
    "hydra-composition": "Hydra 1.1 and later compose fairseq's configs by other rules",
    "hydra-omegaconf": "omegaconf 2.1 and later read fairseq's configs by other rules",
    # Finding our criterions and our optimiser.
    "hydra-presets": "Hydra does not know where our presets are",
    "hydra-criterions": "under Hydra, our criterions are registered too late for defaults",
    "own-user-dir": "fairseq takes only one --user-dir, so yours would exclude ours",
    "optimizer-name": "fairseq does not know fused_adam without our --user-dir",
    "spawned-criterions": "spawned ranks and loaded checkpoints do not know our criterions",
    "criterion-names": "code that tests for the criterion x does not recognise fused_x",
}

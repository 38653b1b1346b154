"""Real fairseq tasks, models and criterions, built in this process from command-line flags."""

import copy
import shlex
from functools import cache
from typing import Any, NamedTuple

import torch
from fairseq import metrics, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from tests.support import warm  # noqa: F401
from tests.support.commands import DECODER, ENCODER, TRANSFORMER, USER_DIR
from tests.support.copies import forget_task_state

LSTM = (
    "--arch lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16 "
    "--dropout 0"
)
LANGUAGE_MODEL = (
    f"--task language_modeling --arch transformer_lm {DECODER} --sample-break-mode eos "
    "--decoder-input-dim 16 --decoder-output-dim 16"
)
MASKED_LM = (
    f"--task masked_lm --arch roberta {ENCODER} --dropout 0 --attention-dropout 0 "
    "--sample-break-mode eos --mask-prob 0.4 --tokens-per-sample 16 --max-positions 16"
)
SPEECH = f"--task speech_to_text --arch s2t_transformer {ENCODER} {DECODER} --conv-channels 8"
_WAVE = (
    f"{ENCODER} --conv-feature-layers [(8,10,5)]+[(8,4,4)]*3 --conv-pos 4 --conv-pos-groups 2 "
    "--final-dim 8 --mask-length 2 --min-sample-size 1000"
)
WAV2VEC = f"--task audio_pretraining --arch wav2vec2 {_WAVE} --latent-vars 3 --num-negatives 5"
HUBERT = (
    f"--task hubert_pretraining --arch hubert {_WAVE} --label-rate 50 --labels \"['km']\" "
    "--max-sample-size 9000"
)
CMLM = f"--task translation_lev --noise random_mask --arch cmlm_transformer {ENCODER} {DECODER}"
PAIRS = "--lang-pairs src-tgt,src-alt"
MULTILINGUAL = {
    "multilingual_translation": (
        f"--task multilingual_translation {PAIRS} --arch multilingual_transformer {ENCODER} "
        f"{DECODER} --share-encoders"
    ),
    "translation_multi_simple_epoch": (
        f"--task translation_multi_simple_epoch {PAIRS} --langs src,tgt,alt {TRANSFORMER} "
        "--decoder-langtok"
    ),
}
FUSABLE = {
    "untied": TRANSFORMER,
    "tied": f"{TRANSFORMER} --share-all-embeddings",
    "bart": f"--arch bart_base {ENCODER} {DECODER}",
    "lstm": LSTM,
    "tied-lstm": f"{LSTM} --share-decoder-input-output-embed",
    "language-model": LANGUAGE_MODEL,
}


class Setup(NamedTuple):
    task: Any
    model: Any
    criterion: Any
    sample: dict


def is_audio(flags):
    return "_pretraining" in flags or "audio_finetuning" in flags


def folder_for(data, flags):
    if data.parent.name.startswith("translations"):
        return data
    if "language_modeling" in flags or "--task masked_lm" in flags:
        return data / "lm"
    if is_audio(flags):
        return data / "audio"
    if "--lang-pairs" in flags:
        return data / "multi"
    return data / "speech" if "speech_to_text" in flags else data


@cache
def parsed(data, flags):
    words = shlex.split(f"{folder_for(data, flags)} --user-dir {USER_DIR} {flags}")
    import fairseq_ext  # noqa: F401  (the parser lists the criterions that exist when it is made)

    return options.parse_args_and_arch(options.get_training_parser(), words)


def build(data, flags, sentences=5):
    # fairseq builds from a namespace too, and Hydra would take a second to convert it.
    args = copy.deepcopy(parsed(data, flags))
    parts = (args,) * 3
    if is_audio(flags):  # these need the real thing
        cfg = convert_namespace_to_omegaconf(args)
        parts = cfg.task, cfg.model, cfg.criterion
    forget_task_state()
    task = tasks.setup_task(parts[0])
    # Before the data, as in fairseq-train.
    criterion = task.build_criterion(parts[2])
    task.load_dataset("train", combine=True)
    dataset = task.dataset("train")
    torch.manual_seed(1)
    sample = dataset.collater([dataset[index] for index in range(sentences)])
    return Setup(task, task.build_model(parts[1]), criterion, sample)


def logged(criterion, *outputs):
    """What the trainer's log would show."""
    with metrics.aggregate(new_root=True) as meters:
        type(criterion).reduce_metrics(outputs)
    return meters.get_smoothed_values()


def gradients(loss, model):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_loss(loss, expected, model, tolerance=1e-4):
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    ours, theirs = gradients(loss, model), gradients(expected, model)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)

"""Tiny pre-trained speech encoders, and the flags that fine-tune them with CTC."""

import torch
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf

from fairseq_ext.compat.older import ctc_task, stored_config
from tests.support import models

ENCODERS = {
    "wav2vec": models.WAV2VEC,
    "pre-norm": f"{models.WAV2VEC} --layer-norm-first --extractor-mode layer_norm --normalize",
    "hubert": models.HUBERT,
}
MASKING = "--apply-mask --mask-prob 0.3 --mask-length 2"
NOISY = f"{MASKING} --dropout 0.1 --final-dropout 0.1 --layerdrop 0.3"


def write_encoder(data, kind, path):
    """Of three layers, with no weight left at its symmetric start."""
    flags = f"{ENCODERS[kind]} --encoder-layers 3 --criterion cross_entropy"
    task, model, _, _ = models.build(data, flags)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    cfg = convert_namespace_to_omegaconf(models.parsed(data, flags))
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state = {
        "cfg": stored_config(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)),
        "args": None,
        "model": model.state_dict(),
        "task_state": getattr(task, "state_dict", dict)(),
        "optimizer_history": [{**history, "num_updates": 0}],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    torch.save(state, path)
    return path


def fine_tuning(kind, path, labels="ltr"):
    """The labels `big` are the same letters, in a dictionary that is large enough to be fused."""
    if kind == "hubert":
        task = f"hubert_pretraining --labels \"['{labels}']\" --fine-tuning --single-target"
        return f"--task {task} --pad-audio --arch hubert_ctc --w2v-path {path}"
    task = f"{ctc_task()} --labels {labels}" + " --normalize" * (kind == "pre-norm")
    return f"--task {task} --arch wav2vec_ctc --w2v-path {path}"

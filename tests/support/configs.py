"""What fairseq makes of some configs, as plain values to compare between versions of Hydra.

As a program, it takes the data's folder, a folder to work in and a checkpoint to open.
"""

import copy
import importlib
import os
import pickle
import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Optional
from unittest.mock import patch

import torch
from fairseq import checkpoint_utils, options
from fairseq.dataclass import FairseqDataclass, utils
from fairseq_cli import hydra_train, train
from hydra.core.global_hydra import GlobalHydra
from omegaconf import II, DictConfig, OmegaConf, open_dict

from fairseq_ext.compat.speech import examples_folder
from tests.support.commands import TRAINING, TRANSFORMER

JOB = """# @package _group_
defaults: [{size: small}]
common: {seed: '${env:A_SEED}', log_file: '${env:NO_SUCH_VARIABLE,none}'}
dataset: {batch_size: 1}
task: {_name: translation, data: '???'}
model: {_name: transformer}
optimization: {max_update: 7}
lr_scheduler: {_name: tri_stage}
"""


@dataclass
class Settings(FairseqDataclass):
    size: int = 3
    label: Optional[str] = None  # noqa: UP045
    as_float: float = II("size")
    as_text: str = II("label")
    path: str = "???"
    same_path: str = II("path")
    elsewhere: int = II("task.size")


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (Exception, SystemExit):
        return "raises"


def plain(value):
    if isinstance(value, DictConfig):
        value = OmegaConf.to_container(value)
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, dict):
        # Hydra names the same log file in another way.
        return {key: plain(item) for key, item in value.items() if key != "job_logging_cfg"}
    return repr(value)


def from_flags(flags):
    args = options.parse_args_and_arch(options.get_training_parser(), flags.split())
    return utils.convert_namespace_to_omegaconf(args)


def from_files(words):
    GlobalHydra.instance().clear()
    with (
        patch.object(sys, "argv", ["fairseq-hydra-train", *words.split(), "hydra.run.dir=run"]),
        patch.object(hydra_train.distributed_utils, "call_main") as start,
    ):
        hydra_train.cli_main()
    return start.call_args[0][0]


def rules():
    cfg, typed = from_flags("data --arch lstm"), OmegaConf.structured(Settings)
    copy.deepcopy(cfg).model.dropout = 0.5
    found = {
        "a copy's flags are its own": repr(cfg.model.dropout),
        "None gives the default": outcome(cfg.dataset.get, "batch_size", 5),
        "a struct's absent key": outcome(getattr, cfg.dataset, "absent", 5),
        "an interpolation keeps its type": outcome(getattr, typed, "as_float"),
        "an interpolation gives None": outcome(getattr, typed, "as_text"),
        "an interpolation of ???": outcome(getattr, typed, "same_path"),
        "an interpolation of nothing is absent": repr("elsewhere" in typed),
        "an interpolation of nothing gives the default": outcome(typed.get, "elsewhere", 5),
        "??? replaces a default": outcome(lambda: OmegaConf.merge(typed, {"size": "???"}).size),
    }
    typed.elsewhere = 0
    found["??? is passed on"] = repr(OmegaConf.to_container(typed, resolve=True)["same_path"])
    with open_dict(cfg):
        found["an open config's absent key"] = outcome(getattr, cfg.dataset, "absent", 5)
    return found


def configs():
    Path("size").mkdir()
    Path("size/small.yaml").write_text("# @package _global_\ndataset: {batch_size: 2}")
    Path("job.yaml").write_text(JOB)
    os.environ["A_SEED"] = "12"
    job = f"--config-dir {Path.cwd()} --config-name job"
    example = f"--config-dir {examples_folder()}/wav2vec/config/finetuning --config-name base_10h"
    return {
        "flags": plain(from_flags("data --arch transformer --optimizer adam --lr 1 --fp16")),
        "job": plain(from_files(job)),
        "misspelt": outcome(lambda: bool(from_files(f"{job} +optimization.max_updates=1"))),
        "example": plain(from_files(f"{example} task.data=data +model.final_dropout=0.2")),
        "preset": plain(from_files("--config-name fused_hubert task.data=data")),
    }


def weights(data):
    flags = f"{data} {TRAINING} {TRANSFORMER} --dropout 0.1 --max-update 2 --disable-validation"
    cfg = from_flags(flags)
    # As a fine-tuned model keeps the config of the one that it began from.
    cfg.model.w2v_args = from_flags("data --arch lstm")
    cfg.model.own = OmegaConf.create({"sizes": [1, 2]})
    train.main(cfg)
    return torch.load("checkpoints/checkpoint_last.pt", weights_only=False)["model"]


def opened(path):
    cfg = checkpoint_utils.load_checkpoint_to_cpu(str(path))["cfg"]
    inner = cfg.model.w2v_args
    looked_up = [getattr(cfg.dataset, "absent", 5), inner.dataset.get("batch_size", 6)]
    looked_up.append(cfg.model.own.sizes[1])
    return plain(cfg), looked_up


def observe(data, folder):
    os.chdir(folder)
    found = rules()
    importlib.import_module("tests.support.warm")  # omegaconf 2.0 would take long over the rest
    return {"rules": found, "configs": configs(), "weights": weights(data)}


if __name__ == "__main__":
    found = {**observe(*sys.argv[1:3]), "opened": opened(sys.argv[3])}
    Path("found.pickle").write_bytes(pickle.dumps(found))

"""What every import starts and ends with: Hugging Face's files, and fairseq's checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf, open_dict

from ...compat.models import drop_fast_path_copies
from ...compat.older import stored_config
from ...files import InputError


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of its file formats raises its own kind
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load {name} ({reason}); give a model's name on the Hugging Face Hub, or a "
            "folder with its config, weights and tokeniser"
        ) from None


def load_weights(auto_class: Any, name: str) -> tuple[Any, list[str]]:
    """The model in fp32, and the weights that its files lack."""
    model, report = auto_class.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    return model.float(), sorted(report["missing_keys"])


def parsed_config(folder: Path, flags: str, **groups: dict[str, Any]) -> Any:
    args = options.parse_args_and_arch(options.get_training_parser(), [str(folder), *flags.split()])
    cfg = convert_namespace_to_omegaconf(args)
    for group, values in groups.items():
        with open_dict(cfg[group]):
            cfg[group].update(values)
    return cfg


def save_checkpoint(folder: Path, cfg: Any, model: Any, criterion: str, **more: Any) -> None:
    history = {
        "criterion_name": criterion,
        "optimizer_name": "FairseqAdam",
        "lr_scheduler_state": {"best": None},
        "num_updates": 0,
    }
    weights = dict(model.state_dict())
    drop_fast_path_copies(weights)
    settings = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True)
    if isinstance(settings["task"], dict):
        # On fairseq's main branch, `from_pretrained` would turn this name into a whole config.
        settings["task"].pop("bpe", None)
    state = {
        "args": None,
        "cfg": stored_config(settings),
        "model": weights,
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    with (folder / "model.pt").open("wb") as file:
        torch.save({**state, **more}, file)

"""What a command or a Hydra config needs in order to name our optimiser, with any criterion."""

from __future__ import annotations

import argparse
import importlib
from types import ModuleType
from typing import Any

from .imports import around

OPTIMIZER = "fused_adam"


def _find(name: Any, common: Any) -> None:
    from fairseq import optim, utils

    if name == OPTIMIZER and name not in optim.OPTIMIZER_REGISTRY:
        utils.import_user_module(common)  # it may have an optimiser of that name
        if name not in optim.OPTIMIZER_REGISTRY:
            importlib.import_module("fairseq_ext.optim")


def _before_parsing(module: ModuleType) -> None:
    @around(module, "parse_args_and_arch")
    def _(parse: Any, parser: Any, input_args: Any = None, *args: Any, **options: Any) -> Any:
        peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--optimizer", "--user-dir"):
            peek.add_argument(flag, nargs="?")
        given = peek.parse_known_args(input_args)[0]
        _find(given.optimizer, given)
        return parse(parser, input_args, *args, **options)


def _before_composing(module: ModuleType) -> None:
    """So that `optimizer=fused_adam` chooses it, as `optimizer=adam` does."""
    from hydra.core.config_store import ConfigStore

    node = module.FairseqAdamConfig(_name=OPTIMIZER)
    ConfigStore.instance().store(OPTIMIZER, node, group="optimizer", provider="fairseq")


def _with_defaults(module: ModuleType) -> None:
    @around(module, "add_defaults")
    def _(add_defaults: Any, cfg: Any) -> None:
        from fairseq.dataclass.utils import merge_with_parent
        from fairseq.optim import OPTIMIZER_DATACLASS_REGISTRY
        from omegaconf import OmegaConf

        given = cfg.get("optimizer")
        if getattr(given, "_name", given) != OPTIMIZER:
            return add_defaults(cfg)
        is_known = OPTIMIZER in OPTIMIZER_DATACLASS_REGISTRY
        add_defaults(cfg)
        _find(OPTIMIZER, cfg.get("common"))
        config = OPTIMIZER_DATACLASS_REGISTRY.get(OPTIMIZER)
        if config and not is_known and OmegaConf.get_type(cfg, "optimizer") is not config:
            settings = OmegaConf.create({"_name": given}) if isinstance(given, str) else given
            cfg.optimizer = merge_with_parent(config, settings)
        return None


def _before_training(module: ModuleType) -> None:
    """A rank that fairseq has spawned has parsed nothing."""

    @around(module.Trainer, "__init__")
    def _(init: Any, self: Any, *args: Any, **options: Any) -> None:
        init(self, *args, **options)
        _find(getattr(self.cfg.optimizer, "_name", None), self.cfg.common)


PLACES = {
    "fairseq.options": _before_parsing,
    "fairseq.optim.adam": _before_composing,
    "fairseq.dataclass.initialize": _with_defaults,
    "fairseq.trainer": _before_training,
}


def offer_optimizer(module: ModuleType) -> bool:
    PLACES[module.__name__](module)
    return True

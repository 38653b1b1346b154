"""What a command or a Hydra config needs in order to name one of our criterions."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from functools import wraps
from types import ModuleType
from typing import Any

from .criterion_names import CRITERIONS, PREFIX
from .older import ctc_task

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_REGISTRY = "fairseq_ext.criterions._registry"


def register_user_dir(_: ModuleType) -> None:
    """Let a config say `${fairseq_ext:user_dir}`: Hydra needs an absolute path."""
    from omegaconf import OmegaConf

    # Forks use omegaconf 2.1 or later, which warns about the older method.
    register = getattr(OmegaConf, "register_new_resolver", None) or OmegaConf.register_resolver
    register("fairseq_ext", lambda key: {"user_dir": lambda: PACKAGE, "ctc_task": ctc_task}[key]())


def offer_presets(module: ModuleType) -> bool:
    """fairseq-hydra-train finds our presets by name, after any of --config-dir."""
    from hydra.core.config_search_path import SearchPathQuery

    create = module.Hydra.create_main_hydra2.__func__

    @wraps(create)
    def create_with_presets(cls: type, task_name: str, *args: Any, **options: Any) -> Any:
        if task_name == "hydra_train" and (search := options.get("config_search_path")):
            folder = f"file://{os.path.join(PACKAGE, 'presets')}"
            search.prepend("fairseq-ext", folder, SearchPathQuery(provider="schema"))
        return create(cls, task_name, *args, **options)

    module.Hydra.create_main_hydra2 = classmethod(create_with_presets)
    return True


def _find(name: Any, common: Any) -> None:
    """Register `name` if it is ours, beside whatever the user's `user_dir` registers."""
    from fairseq import utils
    from fairseq.criterions import CRITERION_REGISTRY

    if name in CRITERIONS or str(name).startswith(PREFIX):
        # The user's own package comes first: it may be another copy of ours, or use this name.
        utils.import_user_module(common)
        if name not in CRITERION_REGISTRY:
            importlib.import_module(_REGISTRY)
    _catch_up()


def _catch_up() -> None:
    """A user's module may have taken `register_criterion` before we followed it."""
    if _REGISTRY in sys.modules:
        sys.modules[_REGISTRY].update_registry()


def register_before_use(module: ModuleType) -> bool:
    """fairseq-hydra-train fills in and resolves the config before it imports `user_dir`."""
    add_defaults = module.add_defaults

    @wraps(add_defaults)
    def add_our_defaults(cfg: Any) -> None:
        from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
        from fairseq.dataclass.utils import merge_with_parent
        from omegaconf import DictConfig, OmegaConf, open_dict

        criterion = cfg.get("criterion")
        name = criterion.get("_name") if isinstance(criterion, DictConfig) else criterion
        is_fused_stock = str(name).startswith(PREFIX) and name[len(PREFIX) :] in CRITERION_REGISTRY
        # What `user_dir` defines is filled in later, as without us: AV-HuBERT's would not resolve.
        if not (name in CRITERIONS or is_fused_stock):
            _catch_up()
            return add_defaults(cfg)
        settings = {"_name": name} if name is criterion else OmegaConf.to_container(criterion)
        with open_dict(cfg):
            # Renamed, a node of the stock config's class could not be merged into ours.
            del cfg["criterion"]
            cfg.criterion = None
        add_defaults(cfg)
        _find(name, cfg.get("common"))
        cfg.criterion = settings
        if config := CRITERION_DATACLASS_REGISTRY.get(name):
            cfg.criterion = merge_with_parent(config, cfg.criterion)
        return None

    vars(module)["add_defaults"] = add_our_defaults
    return True


def register_before_parsing(module: ModuleType) -> bool:
    """fairseq takes one --user-dir, and it may be the user's own."""
    parse = module.parse_args_and_arch

    @wraps(parse)
    def parse_args_and_arch(parser: Any, input_args: Any = None, *args: Any, **options: Any) -> Any:
        peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--criterion", "--user-dir"):
            peek.add_argument(flag, nargs="?")
        given = peek.parse_known_args(input_args)[0]
        module.utils.import_user_module(given)  # as `parse` is about to
        _find(given.criterion, given)
        return parse(parser, input_args, *args, **options)

    vars(module)["parse_args_and_arch"] = parse_args_and_arch
    return True


def register_before_building(module: ModuleType) -> bool:
    """A rank that fairseq has spawned, or a checkpoint's criterion, is parsed by no one."""
    build = module.build_criterion

    @wraps(build)
    def build_criterion(cfg: Any, *args: Any, **options: Any) -> Any:
        _find(getattr(cfg, "criterion", None) or getattr(cfg, "_name", None), None)
        return build(cfg, *args, **options)

    vars(module)["build_criterion"] = build_criterion
    return True

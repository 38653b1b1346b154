"""What a command or a Hydra config needs in order to name one of our criterions."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from functools import wraps
from types import ModuleType
from typing import Any

from .older import ctc_task

PREFIX = "fused_"
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_REGISTRY = "fairseq_ext.criterions._registry"
# Listed here so that a job with any other criterion imports nothing of ours.
CRITERIONS = (
    "contrastive",
    "fused_cross_entropy",
    "fused_ctc",
    "fused_distillation",
    "fused_hubert",
    "fused_label_smoothed_cross_entropy",
    "fused_label_smoothed_cross_entropy_with_alignment",
    "fused_label_smoothed_cross_entropy_with_ctc",
    "fused_masked_lm",
    "fused_rdrop",
    "fused_wav2vec",
    "label_smoothed_cross_entropy_r3f",
    "sentence_prediction_r3f",
    "weighted_model_loss",
)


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


class _EitherName(str):
    """`fused_x`, which also equals `x`. A checkpoint gets plain text."""

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.removeprefix(PREFIX))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce_ex__(self, _: Any) -> Any:
        return "".__class__, (str(self),)

    __hash__ = str.__hash__


def _is_fused_for_us(name: Any) -> bool:
    from fairseq.criterions import CRITERION_REGISTRY

    if name in CRITERION_REGISTRY:
        return "fuses" in vars(CRITERION_REGISTRY[name])
    return name not in CRITERIONS and str(name).removeprefix(PREFIX) in CRITERION_REGISTRY


def answer_to_both_names(module: ModuleType) -> bool:
    """Tasks and models test `args.criterion`, as LSTMs do for `adaptive_loss`."""
    name = "setup_task" if module.__name__.endswith("tasks") else "build_model"
    build = getattr(module, name)

    @wraps(build)
    def build_for_either(cfg: Any, *args: Any, **options: Any) -> Any:
        if isinstance(cfg, argparse.Namespace) and _is_fused_for_us(vars(cfg).get("criterion")):
            cfg.criterion = _EitherName(cfg.criterion)
        return build(cfg, *args, **options)

    vars(module)[name] = build_for_either
    return True

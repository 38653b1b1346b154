"""Repairs for fairseq-hydra-train."""

from __future__ import annotations

import argparse
import importlib
import sys
from types import ModuleType
from typing import Any

from . import criterion_names, newer_hydra, newer_omegaconf
from .imports import Overlay, Repair, source_has

BASE_LAYERS_MODULES = ("fairseq.trainer", "fairseq.distributed.utils")


def show_real_error(module: ModuleType) -> bool:
    """Hydra 1.0 trims a traceback in ways that fail on newer Pythons, and so hides the error."""
    report = module.run_and_report
    if not source_has(report, "etype="):
        return False

    def run_and_report(function: Any) -> Any:
        try:
            return function()
        except module.CompactHydraException as error:
            mistake = error

        def fail() -> None:
            raise mistake

        # Hydra prints a mistake in the config with no traceback, which still works.
        return report(fail)

    vars(module)["run_and_report"] = run_and_report
    return True


def default_base_layers(module: ModuleType) -> bool:
    """For a model with no dataclass, such as `transformer`, omegaconf 2.0 reads the absent
    `base_layers` as None, which fairseq then compares with 0.

    The config is left alone, since a model that has a dataclass would refuse a new key.
    """

    def read(owner: object, name: str, *default: object) -> Any:
        value = getattr(owner, name, *default)
        return 0 if value is None and name == "base_layers" else value

    vars(module)["getattr"] = read
    return True


def expand_bare_names(module: ModuleType) -> bool:
    """fairseq reads `criterion: masked_lm` as a `_name`, but too late for that to be overridden."""
    from omegaconf import OmegaConf, open_dict

    loader = module.ConfigLoaderImpl
    apply_overrides = loader._apply_overrides_to_config

    def expand_and_apply(overrides: Any, cfg: Any) -> None:
        if getattr(OmegaConf.get_type(cfg), "__name__", None) == "FairseqConfig":
            keys = [override.key_or_group for override in overrides]
            for group in {key.partition(".")[0] for key in keys if "." in key}:
                if isinstance(name := OmegaConf.select(cfg, group), str):
                    with open_dict(cfg):
                        cfg[group] = {"_name": name}
        apply_overrides(overrides, cfg)

    loader._apply_overrides_to_config = staticmethod(expand_and_apply)
    return True


class _OldImporter:
    def find_module(self, name: str) -> _OldImporter:
        return self

    def load_module(self, name: str) -> ModuleType:
        return importlib.import_module(name)


def load_plugins_by_import(module: ModuleType) -> bool:
    """Hydra 1.0 loads its plug-ins through `find_module`, which Python 3.12 removed."""
    if sys.version_info < (3, 12) or source_has(module, "find_spec"):
        return False
    walk = module.pkgutil.walk_packages

    def walk_packages(*args: Any, **kwargs: Any) -> list[tuple[Any, str, bool]]:
        return [(_OldImporter(), name, is_package) for _, name, is_package in walk(*args, **kwargs)]

    vars(module)["pkgutil"] = Overlay(module.pkgutil, walk_packages=walk_packages)
    return True


def write_help_out(module: ModuleType) -> bool:
    """Hydra 1.3 gives argparse an object for one help text, which Python 3.14 refuses."""
    if sys.version_info < (3, 14) or not source_has(module, "LazyCompletionHelp"):
        return False

    class ArgumentParser(argparse.ArgumentParser):
        def add_argument(self, *args: Any, **options: Any) -> Any:
            if options.get("help") is not None:
                options["help"] = str(options["help"])
            return super().add_argument(*args, **options)

    vars(module)["argparse"] = Overlay(argparse, ArgumentParser=ArgumentParser)
    return True


REPAIRS = (
    Repair("hydra-help", ("hydra._internal.utils",), write_help_out),
    Repair("hydra-plugins", ("hydra.core.plugins",), load_plugins_by_import),
    Repair("hydra-errors", ("hydra._internal.utils",), show_real_error),
    Repair("hydra-legacy-models", BASE_LAYERS_MODULES, default_base_layers),
    Repair("hydra-bare-names", ("hydra._internal.config_loader_impl",), expand_bare_names),
    Repair("hydra-composition", ("fairseq.dataclass.utils",), newer_hydra.compose_as_before),
    Repair("hydra-omegaconf", newer_omegaconf.CONFIG_MAKERS, newer_omegaconf.keep_config_rules),
    Repair("criterion-names", (*criterion_names.ENTRIES,), criterion_names.answer_to_both_names),
)

"""Makes a later Hydra compose fairseq's configs as 1.0 did, for which fairseq was written.

A `defaults` list without `_self_` overrides the file that has it, and `+` refuses a misspelt key.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from .imports import around
from .newer_omegaconf import is_fairseqs, is_newer_than_fairseq

_is_strict = ContextVar("is_strict", default=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hydra tells a program's authors to move on from 1.0, which fairseq's users cannot do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"(?s).*hydra\.cc/docs/\S*upgrades")
        yield


def _has_fairseqs_schema(config_name: str | None) -> bool:
    from hydra.core.config_store import ConfigStore

    schema = ConfigStore.instance().repo.get(f"{str(config_name).removesuffix('.yaml')}.yaml")
    return schema is not None and is_fairseqs(schema.node)


def _keep_composition() -> None:
    from hydra._internal import defaults_list
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from omegaconf import DictConfig, OmegaConf

    @around(ConfigLoaderImpl, "load_configuration")
    def load_quietly(load: Any, self: Any, config_name: Any, *args: Any, **options: Any) -> Any:
        if not _has_fairseqs_schema(config_name):
            return load(self, config_name, *args, **options)
        with _quiet():
            return load(self, config_name, *args, **options)

    @around(defaults_list, "_validate_self")
    def put_self_first(validate: Any, containing_node: Any, defaults: Any, **options: Any) -> Any:
        """In 1.0, what a `defaults` list brings overrides the file that lists it."""
        is_added = validate(containing_node, defaults, **options)
        is_primary = containing_node.primary
        if is_added and is_primary and _has_fairseqs_schema(containing_node.get_config_path()):
            defaults.sort(key=lambda default: not default.is_self())
        return is_added

    @around(ConfigLoaderImpl, "_apply_overrides_to_config")
    def add_keys_as_before(apply: Any, overrides: Any, cfg: Any) -> None:
        if not _is_strict.get():
            OmegaConf.set_struct(cfg, False)
        # Later versions let `+` add any key to a dataclass, so a misspelt one would do nothing.
        for override in overrides if is_fairseqs(cfg) else ():
            group, _, key = override.key_or_group.rpartition(".")
            node = OmegaConf.select(cfg, group) if group and override.is_add() else None
            if isinstance(node, DictConfig) and node._is_typed():
                node._validate_get(key)
        apply(overrides, cfg)


@contextmanager
def _initialize(config_path: str) -> Iterator[None]:
    """A program that has its own Hydra config gets its `version_base` back."""
    import hydra

    # Hydra 1.1 has none.
    base = hydra.version.VersionBase.instance() if hasattr(hydra, "version") else None
    before = dict(vars(base)) if base else {}
    try:
        # The path is relative to fairseq's module, which is two frames up.
        with _quiet(), hydra.initialize(config_path=config_path, caller_stack_depth=3):
            yield
    finally:
        if base:
            vars(base).update(before)


def _compose(config_name: str, overrides: list[str], strict: bool) -> Any:
    import hydra

    token = _is_strict.set(strict)
    try:
        return hydra.compose(config_name, overrides)
    finally:
        _is_strict.reset(token)


def compose_as_before(module: ModuleType) -> bool:
    if not is_newer_than_fairseq():
        return False
    from hydra._internal import defaults_list

    if not hasattr(defaults_list._validate_self, "__wrapped__"):
        _keep_composition()
    vars(module).update(initialize=_initialize, compose=_compose)
    # These come as fairseq-hydra-train is imported, and as it enters `hydra.run.dir`.
    warnings.filterwarnings("ignore", r"\s*The version_base ", module=r"fairseq_cli\.")
    warnings.filterwarnings("ignore", "Future Hydra versions will no longer change working dir")
    return True

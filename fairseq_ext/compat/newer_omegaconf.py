"""Makes a later omegaconf treat fairseq's configs as 2.0 did, for which fairseq was written.

Most differences are silent. These are the rules of 2.0 that are kept:

- An absent key is None, unless the config is a struct. A checkpoint's config is a struct.
- `cfg.get(key, default)` gives the default where the value is None.
- `???` in a file must be given, even where the dataclass has a default.
- An interpolation keeps its value's type, and `${env:NAME}` works.
- A deep copy of a config has its own copy of a `Namespace`.

A config is fairseq's if fairseq made or loaded it, or if it has one of fairseq's dataclasses.
Any other config in the process behaves as its omegaconf documents.
"""

from __future__ import annotations

import copy
import os
import sys
from argparse import Namespace
from types import ModuleType
from typing import Any

from .imports import Overlay, around, source_has

CONFIG_MAKERS = ("fairseq.dataclass.utils", "fairseq.checkpoint_utils", "fairseq_cli.hydra_train")
_FLAG = "fairseq"
_MISSING = "???"


def is_newer_than_fairseq() -> bool:
    """A fork that has moved on to a later Hydra is left as it is."""
    import omegaconf

    if omegaconf.__version__.startswith("2.0."):
        return False
    import fairseq.dataclass.utils as utils

    return source_has(utils, "strict=False")


def is_fairseqs(node: Any) -> bool:
    while node is not None:
        metadata = vars(node)["_metadata"]
        bases = getattr(metadata.object_type, "__mro__", ())
        if metadata.flags.get(_FLAG) or any(x.__name__ == "FairseqDataclass" for x in bases):
            return True
        node = vars(node)["_parent"]
    return False


def _keep_lookups() -> None:
    from omegaconf import DictConfig, MissingMandatoryValue, errors
    from omegaconf._utils import _DEFAULT_MARKER_ as no_default
    from omegaconf.basecontainer import BaseContainer

    @around(DictConfig, "_get_impl")
    def absent_is_none(get: Any, self: Any, key: Any, default_value: Any, **options: Any) -> Any:
        content = vars(self)["_content"]
        is_absent = isinstance(content, dict) and isinstance(key, str) and key not in content
        if is_absent and default_value is no_default and key[:2] != "__" and is_fairseqs(self):
            return self._validate_get(key)  # it raises for a struct
        return get(self, key, default_value, **options)

    @around(BaseContainer, "_resolve_with_default")
    def none_is_absent(
        resolve: Any, self: Any, key: Any, value: Any, default_value: Any = no_default
    ) -> Any:
        try:
            result = resolve(self, key, value, default_value)
        except errors.InterpolationResolutionError:
            if default_value is no_default or not is_fairseqs(self):
                raise
            return default_value
        is_missing = isinstance(result, str) and result == _MISSING
        if not ((result is None or is_missing) and is_fairseqs(self)):
            return result
        if default_value is not no_default:
            return default_value
        if is_missing:
            raise MissingMandatoryValue("Missing mandatory value: $FULL_KEY")
        return None

    @around(DictConfig, "__contains__")
    def unresolved_is_absent(contains: Any, self: Any, key: Any) -> bool:
        if not contains(self, key):
            return False
        node = self._get_node(key)
        if node._is_interpolation() and is_fairseqs(self):
            return node._maybe_dereference_node() is not None
        return True


def _keep_interpolations() -> None:
    from omegaconf import AnyNode, Container, OmegaConf, errors

    @around(Container, "_validate_and_convert_interpolation_result")
    def keep_type(convert: Any, self: Any, *, value: Any, **options: Any) -> Any:
        # fairseq's own annotations are often wrong, such as `bool` for a value that may be None.
        return convert(self, value=AnyNode() if is_fairseqs(self) else value, **options)

    @around(Container, "_resolve_node_interpolation")
    def pass_missing_on(resolve: Any, self: Any, *args: Any, **options: Any) -> Any:
        try:
            return resolve(self, *args, **options)
        except errors.InterpolationToMissingValueError:
            if not is_fairseqs(self):
                raise
            return AnyNode(_MISSING)

    def read_variable(name: str, *default: Any) -> Any:
        if name not in os.environ and default:
            return default[0]
        text = os.environ[name]
        for parse in (int, float):
            try:
                return parse(text)
            except ValueError:
                continue
        return {"true": True, "false": False}.get(text.lower(), text)

    if not OmegaConf.has_resolver("env"):
        OmegaConf.register_new_resolver("env", read_variable)


def _keep_values() -> None:
    from omegaconf import AnyNode, ValueNode, _utils
    from omegaconf.basecontainer import BaseContainer

    @around(BaseContainer, "_map_merge")
    def keep_mandatory(merge: Any, dest: Any, src: Any, *args: Any, **options: Any) -> None:
        """A config that says `???` asks for a value, and must not get the dataclass's default."""
        merge(dest, src, *args, **options)
        content = vars(src)["_content"]
        for key, node in content.items() if isinstance(content, dict) else ():
            if isinstance(node, ValueNode) and node._is_missing() and is_fairseqs(dest):
                dest._get_node(key)._set_value(_MISSING)

    @around(AnyNode, "__deepcopy__")
    def copy_flags_too(deepcopy: Any, self: Any, memo: Any) -> Any:
        clone = deepcopy(self, memo)
        if isinstance(self._val, Namespace):
            clone._val = copy.deepcopy(self._val, memo)
        return clone

    # fairseq replaces this function for a moment, to put a Namespace into a config.
    if not hasattr(_utils, "is_primitive_type"):
        _utils.is_primitive_type = _utils.is_primitive_type_annotation
        _utils.is_primitive_type_annotation = lambda kind: _utils.is_primitive_type(kind)


def _keep_pickles() -> None:
    """A checkpoint may hold a config itself, and 2.0 cannot read one whose keys' type is `Any`."""
    from omegaconf.basecontainer import BaseContainer

    @around(BaseContainer, "__getstate__")
    def write_as_before(getstate: Any, self: Any) -> Any:
        state = getstate(self)
        # Whoever made the config, it may be on its way into a checkpoint. Later versions read this.
        metadata = state["_metadata"]
        metadata.flags = {**metadata.flags, _FLAG: is_fairseqs(self)}
        for name in ("key_type", "element_type"):
            if getattr(metadata, name) is Any:
                setattr(metadata, name, None)
        return state

    @around(BaseContainer, "__setstate__")
    def read_as_before(setstate: Any, self: Any, state: Any) -> None:
        if state["_metadata"].key_type is None:
            state["_metadata"].flags.setdefault(_FLAG, True)
        setstate(self, state)


def keep_config_rules(module: ModuleType) -> bool:
    if not is_newer_than_fairseq():
        return False
    omegaconf = sys.modules["omegaconf"]
    if not hasattr(omegaconf.DictConfig._get_impl, "__wrapped__"):
        _keep_lookups()
        _keep_interpolations()
        _keep_values()
        _keep_pickles()

    def create(*args: Any, **options: Any) -> Any:
        cfg = omegaconf.OmegaConf.create(*args, **options)._set_flag(_FLAG, True)
        # The release closes a checkpoint's config only where it does not pass this flag.
        if "allow_objects" in options.get("flags", ()):
            omegaconf.OmegaConf.set_struct(cfg, True)
        return cfg

    vars(module)["OmegaConf"] = Overlay(omegaconf.OmegaConf, create=create)
    return True

"""Makes fairseq's start-up cheaper for the tests, without changing what it does.

It spends seconds per run in omegaconf's generic deep copies, in Hydra's parser, and in composing
the same defaults. `test_warm.py` checks the result, and the tests that start a program afresh run
without any of this.
"""

import __future__

import copy
import gc
import inspect
from functools import cache

import omegaconf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.nodes import ValueNode


def _copy_node(node, parent):
    clone = object.__new__(type(node))
    metadata = object.__new__(type(node._metadata))
    vars(metadata).update(vars(node._metadata), flags=copy.copy(node._metadata.flags))
    resolved = metadata.resolver_cache
    metadata.resolver_cache = copy.deepcopy(resolved) if resolved else resolved.copy()
    fields = vars(clone)
    fields.update(vars(node), _metadata=metadata, _parent=parent)
    if isinstance(node, ValueNode):
        fields["_val"] = copy.deepcopy(fields["_val"])
    elif isinstance(content := fields["_content"], dict):
        fields["_content"] = {key: _copy_node(child, clone) for key, child in content.items()}
    elif isinstance(content, list):
        fields["_content"] = [_copy_node(child, clone) for child in content]
    return clone


def _skip_annotations(function):
    """It evaluates those of an inner function at each of its many thousand calls."""
    scope, flags = dict(function.__globals__), __future__.annotations.compiler_flag
    exec(compile(inspect.getsource(function), function.__name__, "exec", flags), scope)
    function.__code__ = scope[function.__name__].__code__


def _compose_once(compose):
    """Start each config from the same composed defaults, and apply only what differs from them."""
    base, plain = [], set()

    def quickly(name, overrides, strict):
        loader = GlobalHydra.instance().config_loader()
        parse = OverridesParser.create().parse_overrides
        if not base:
            # The later one first, since Hydra deletes them by their original positions.
            base.append(compose(name, ["~lr_scheduler", "~criterion"], strict=strict))
            for text in overrides:
                key = text.partition("=")[0]
                if "." in key and (node := base[0].get(key.partition(".")[0])):
                    before = OmegaConf.to_container(node)
                    trial = OmegaConf.create({key.partition(".")[0]: node})
                    loader._apply_overrides_to_config(parse([text]), trial)
                    if OmegaConf.to_container(trial).popitem()[1] == before:
                        plain.add(text)
        cfg = copy.deepcopy(base[0])
        groups, rest = loader.split_by_override_type(
            parse([x for x in overrides if x not in plain])
        )
        chosen = {group.key_or_group: group.value() for group in groups}
        for group, choice in {
            "criterion": "cross_entropy",
            "lr_scheduler": "fixed",
            **chosen,
        }.items():
            cfg.merge_with(loader._load_config_impl(f"{group}/{choice}", None, False)[0])
        loader._apply_overrides_to_config(rest, cfg)
        return cfg

    quickly.slowly = compose
    return quickly


def _warm_up():
    from fairseq import options
    from fairseq.dataclass import utils

    # As from omegaconf 2.1 on, a copy looks its interpolations up in the original's parent.
    for node_class in (DictConfig, ListConfig, *ValueNode.__subclasses__()):
        node_class.__deepcopy__ = lambda node, memo=None: _copy_node(node, node._parent)
    _skip_annotations(omegaconf._utils.get_value_kind)
    parse, parser = OverridesParser.parse_rule, OverridesParser.create()
    parsed = cache(lambda *rule: parse(parser, *rule))
    OverridesParser.parse_rule = lambda _, *rule: copy.copy(parsed(*rule))
    utils.compose = _compose_once(utils.compose)
    # Forked commands inherit the caches that this fills.
    flags = ["data", "--arch", "transformer", "--optimizer", "nag"]
    utils.convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), flags)
    )


if omegaconf.__version__.startswith("2.0."):  # forks use later ones, whose insides differ
    _warm_up()
gc.freeze()
gc.set_threshold(100_000)

"""Makes fairseq's start-up cheaper for the tests, without changing what it does.

Most of its time goes to omegaconf's generic deep copies and to Hydra's parser. `test_warm.py`
checks the result, and the tests that start a program afresh run without any of this.
"""

import copy
import gc
from functools import cache
from unittest.mock import patch

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig
from omegaconf.nodes import ValueNode

PATCHES = []


def _copy_node(node, parent):
    clone = object.__new__(type(node))
    metadata = object.__new__(type(node._metadata))
    vars(metadata).update(vars(node._metadata), flags=copy.copy(node._metadata.flags))
    resolved = metadata.resolver_cache
    metadata.resolver_cache = copy.deepcopy(resolved) if resolved else resolved.copy()
    fields = vars(clone)
    fields.update(vars(node), _metadata=metadata, _parent=parent, _flags_cache=None)
    if isinstance(node, ValueNode):
        fields["_val"] = copy.deepcopy(fields["_val"])
    elif isinstance(content := fields["_content"], dict):
        fields["_content"] = {key: _copy_node(child, clone) for key, child in content.items()}
    elif isinstance(content, list):
        fields["_content"] = [_copy_node(child, clone) for child in content]
    return clone


def _replace(owner, name, function):
    PATCHES.append(patch.object(owner, name, function, create=True))
    PATCHES[-1].start()


def _warm_up():
    from fairseq import options
    from fairseq.dataclass import utils

    for node_class in (DictConfig, ListConfig, *ValueNode.__subclasses__()):
        _replace(node_class, "__deepcopy__", lambda node, memo=None: _copy_node(node, node._parent))
    parse, parser = OverridesParser.parse_rule, OverridesParser.create()
    parsed = cache(lambda *rule: parse(parser, *rule))
    _replace(OverridesParser, "parse_rule", lambda _, *rule: copy.copy(parsed(*rule)))
    # Forked commands inherit the caches that this fills.
    flags = ["data", "--arch", "transformer", "--optimizer", "nag"]
    utils.convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), flags)
    )


_warm_up()
gc.freeze()
gc.set_threshold(100_000)

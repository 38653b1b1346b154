"""Makes fairseq's start-up cheaper for the tests, without changing what it does."""

import copy
import gc

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf.base import Metadata
from omegaconf.nodes import ValueNode


def _copy_metadata(metadata, memo):
    # fairseq spends seconds per run in omegaconf's generic deep copies of these.
    twin = object.__new__(type(metadata))
    vars(twin).update(vars(metadata), flags=copy.copy(metadata.flags))
    twin.resolver_cache = (
        copy.deepcopy(cache, memo) if (cache := twin.resolver_cache) else cache.copy()
    )
    return twin


def _copy_value(node, memo):
    twin = memo[id(node)] = object.__new__(type(node))
    fields = vars(twin)
    fields.update(vars(node), _metadata=_copy_metadata(node._metadata, memo))
    fields.update(_parent=copy.deepcopy(node._parent, memo), _val=copy.deepcopy(node._val, memo))
    return twin


Metadata.__deepcopy__ = _copy_metadata
for node_class in ValueNode.__subclasses__():
    node_class.__deepcopy__ = _copy_value
# Hydra's parser builds its tables on first use, and forked commands inherit them.
OverridesParser.create().parse_overrides(["a.b=1", "a.b='c'", "a.b=null", "a=[0.5]", "a.b=False"])
gc.freeze()
gc.set_threshold(100_000)

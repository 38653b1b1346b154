"""Our flags beside those of someone else's criterion. One that it has too stays its own."""

import argparse
import copy
import copyreg
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from fairseq.dataclass.utils import gen_parser_from_dataclass, merge_with_parent
from omegaconf import DictConfig, OmegaConf

from ._flags import add_flags, defaults_of, flags_of, own_fields, read_names, spelled
from ._likelihood import LikelihoodConfig
from ._sentences import GenerationConfig
from ._weighted_data import DataConfig


@dataclass
class ForeignConfig(GenerationConfig, LikelihoodConfig):
    """These four are no flags here. The last two are read from the criterion itself."""

    flags_of_others: Any = None
    """Those of our names that another part of the job has taken on the command line."""
    train_subset: Any = ""
    sentence_avg: bool = False
    ignore_prefix_size: int = 0


# Only a loss that we make ourselves can be weighted by sentence.
_NOT_OFFERED = {field.name for field in own_fields(DataConfig)}
_NOT_OFFERED |= {"sentence_avg", "ignore_prefix_size", "regression_target"}
_NOT_OFFERED |= {"classification_head_name"}


def offered(criterion: Any) -> list[str]:
    """The names of our flags that this class lacks."""
    config = getattr(criterion, "__dataclass", None)
    taken = _NOT_OFFERED | flags_of(criterion) | set(defaults_of(config) if config else ())
    return [field.name for field in own_fields(ForeignConfig) if field.name not in taken]


class _Extended(type):
    """A class that is made on the fly reaches a spawned rank as the call that made it."""


@cache
def _extended(config: type) -> type:
    return _Extended(config.__name__, (config,), {"__annotations__": {}, "__module__": __name__})


def with_our_flags(config: type) -> Any:
    """A subclass, so that the criterion's plain name gets none of them."""
    add_flags(_extended(config), ForeignConfig, checked=False, without=_NOT_OFFERED)
    return _extended(config)


copyreg.pickle(_Extended, lambda extended: (with_our_flags, extended.__bases__))


def add_our_args(parser: Any, criterion: type) -> None:
    """Last, so that a flag of the optimiser's or another part's keeps its name.

    They get no defaults, which code that asks `getattr(args, "eps", 1e-6)` would take for its own.
    """

    def parse_known_args(*args: Any, **kwargs: Any) -> Any:
        del parser.parse_known_args
        flags: Any = ForeignConfig()
        names = [name for name in offered(criterion) if name != "flags_of_others"]
        # fairseq hands every value to each config that has a field of its name.
        known = {x for action in parser._actions for x in (action.dest, *action.option_strings)}
        if taken := [name for name in names if {name, spelled(name)} & known]:
            parser.set_defaults(flags_of_others=",".join(taken))
        flags._get_all_attributes = lambda: [name for name in names if name not in taken]
        group = parser.add_argument_group("fairseq-ext", argument_default=argparse.SUPPRESS)
        gen_parser_from_dataclass(group, flags, delete_default=True)
        return parser.parse_known_args(*args, **kwargs)

    if isinstance(parser, argparse.ArgumentParser):
        parser.parse_known_args = parse_known_args  # type: ignore[method-assign]


def our_config(cfg: Any, criterion: Any) -> ForeignConfig:
    """`cfg` is what the registry gave: Hydra's config, a dataclass or all the job's flags."""
    ours: Any = ForeignConfig()
    taken = read_names(getattr(cfg, "flags_of_others", None))
    ours.offered = [name for name in offered(type(criterion)) if name not in taken]
    for name in ours.offered:
        if (value := getattr(cfg, name, None)) is not None:
            setattr(ours, name, value)
    job = cfg._get_root() if isinstance(cfg, DictConfig) else None
    settings = criterion, cfg, getattr(job, "optimization", None)
    ours.sentence_avg = any(getattr(x, "sentence_avg", False) for x in settings)
    ours.ignore_prefix_size = getattr(criterion, "ignore_prefix_size", 0)
    # For --bpe and --tokenizer, which are built from a namespace as from their own configs.
    ours._get_root = getattr(cfg, "_get_root", partial(SimpleNamespace, bpe=cfg, tokenizer=cfg))
    return ours


def their_config(cfg: Any, config: type | None) -> Any:
    """Without our flags, which fairseq would hand to any argument of the same name."""
    if config is None:
        return cfg
    names = [field.name for field in fields(config)]
    if isinstance(cfg, DictConfig):
        own = OmegaConf.masked_copy(cfg, names)
        own.__dict__["_parent"] = cfg.__dict__["_parent"]
        return merge_with_parent(config(), own)
    if not is_dataclass(cfg):
        return cfg
    theirs = config()
    vars(theirs).update({name: getattr(cfg, name) for name in names})
    return theirs


def without_unused_flags(job: Any, criterion: type) -> Any:
    """A job's config for its checkpoint, which is then the plain criterion's but for its name."""
    stored, defaults = job.get("criterion"), defaults_of(ForeignConfig)
    if isinstance(job, DictConfig) and isinstance(stored, DictConfig):
        job, stored = copy.deepcopy(job), OmegaConf.to_container(stored, resolve=True)
    if isinstance(stored, Mapping):
        unused = [x for x in offered(criterion) if stored.get(x) == defaults[x]]
        job["criterion"] = {key: value for key, value in stored.items() if key not in unused}
    return job

"""Telling a criterion what fairseq's trainer keeps to itself.

Importing this wraps a few methods of `Trainer`. The wrappers act only for a criterion that is a
`TrainerListener`; with any other, the trainer runs as it always did.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.models import BaseFairseqModel
from fairseq.trainer import Trainer

from .wrappers import has_checkpointed_layers

_UPDATES = "_fairseq_ext_num_updates"
_STATE_KEY = "fairseq_ext"


@dataclass
class Position:
    """Where in an update the criterion is being called."""

    micro_batch: int = 0
    is_filler: bool = False
    update_has_data: bool = False


class TrainerListener:
    """The criterion's side of the wrappers."""

    _may_skip_parameters = False
    """Whether a batch may leave some of the model's parameters without a gradient."""

    _epoch = 1
    _position: Position
    _stored_state: dict[str, Any]
    """Plain data that is saved in the checkpoint's `extra_state` and restored on resume."""

    def _run_update(self, trainer: Any, update: Callable[[], Any]) -> Any:
        return update()

    def _sync(self, trainer: Any, logging_outputs: list[Any], sync: Callable[..., Any]) -> Any:
        return sync(logging_outputs)


def num_updates(model: Any) -> int:
    """How many updates an unwrapped model has had."""
    return getattr(model, _UPDATES, 0)


def data_parallel_group() -> Any:
    """The ranks that hold different batches, or None in a single process."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return distributed_utils.get_data_parallel_group() if distributed else None


def rank_and_world_size() -> tuple[int, int]:
    group = data_parallel_group()
    return (0, 1) if group is None else (group.rank(), group.size())


def _around(method_name: str) -> Callable[[Callable[..., Any]], None]:
    """Have the decorated function stand in for a `Trainer` method, for our criterions alone."""
    original = getattr(Trainer, method_name)

    def install(ours: Callable[..., Any]) -> None:
        @wraps(original)
        def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            criterion = trainer.get_criterion()
            if isinstance(criterion, TrainerListener):
                return ours(trainer, criterion, partial(original, trainer), *args, **kwargs)
            return original(trainer, *args, **kwargs)

        setattr(Trainer, method_name, method)

    return install


@_around("begin_epoch")
def _begin_epoch(trainer: Any, criterion: TrainerListener, original: Any, epoch: int) -> None:
    criterion._epoch = epoch
    original(epoch)


@_around("train_step")
def _train_step(
    trainer: Any, criterion: TrainerListener, original: Any, samples: Any, *args: Any, **kwargs: Any
) -> Any:
    criterion._position = Position(update_has_data=any(samples))
    try:
        return criterion._run_update(trainer, partial(original, samples, *args, **kwargs))
    finally:
        criterion._position = Position()


@_around("_prepare_sample")
def _prepare_sample(
    trainer: Any, criterion: TrainerListener, original: Any, *args: Any, **kwargs: Any
) -> tuple[Any, bool]:
    sample, is_filler = original(*args, **kwargs)
    criterion._position.is_filler = is_filler
    setattr(trainer.get_model(), _UPDATES, trainer.get_num_updates())
    # When a rank's last micro-batch is a filler, the trainer drops the sample size and statistics
    # of its real ones too, yet keeps their gradients. Our `forward` zeroes a filler itself, but
    # some tasks never call it.
    position = criterion._position
    return sample, is_filler and not (position.update_has_data and position.micro_batch)


@_around("_aggregate_logging_outputs")
def _aggregate_logging_outputs(
    trainer: Any,
    criterion: TrainerListener,
    original: Any,
    logging_outputs: list[Any],
    *extras: Any,
    ignore: bool = False,
) -> Any:
    # The sync sends tensors and plain numbers separately, so ranks must not differ in that either.
    numbers = [float(extra) for extra in extras]
    own = [] if ignore else logging_outputs
    return criterion._sync(trainer, own, lambda outputs: original(outputs, *numbers))


@_around("state_dict")
def _state_dict(trainer: Any, criterion: TrainerListener, original: Any) -> Any:
    state = original()
    if criterion._stored_state:
        state["extra_state"][_STATE_KEY] = {**criterion._stored_state, "version": 1}
    return state


@_around("load_checkpoint")
def _load_checkpoint(
    trainer: Any, criterion: TrainerListener, original: Any, *args: Any, **kwargs: Any
) -> Any:
    extra_state = original(*args, **kwargs)
    if extra_state and trainer.get_num_updates() > 0 and not kwargs.get("reset_meters"):
        criterion._stored_state.update(extra_state.get(_STATE_KEY, {}))
    return extra_state


_initialise = Trainer.__init__


@wraps(_initialise)
def _initialise_and_allow_unused(trainer: Any, *args: Any, **kwargs: Any) -> None:
    _initialise(trainer, *args, **kwargs)
    # Under torch's DDP, ranks that reach different parameters would wait for each other for ever.
    # Its search for unused ones cannot see into checkpointed layers.
    may_skip = getattr(trainer.get_criterion(), "_may_skip_parameters", False)
    if may_skip and not has_checkpointed_layers(trainer.get_model()):
        trainer.cfg.distributed_training.find_unused_parameters = True


Trainer.__init__ = _initialise_and_allow_unused
_set_num_updates = BaseFairseqModel.set_num_updates


@wraps(_set_num_updates)
def _remember_num_updates(model: Any, num_updates: int) -> None:
    # Outside the trainer, as in fairseq-validate or a loop of the user's, only the model is told.
    setattr(model, _UPDATES, num_updates)
    _set_num_updates(model, num_updates)


BaseFairseqModel.set_num_updates = _remember_num_updates

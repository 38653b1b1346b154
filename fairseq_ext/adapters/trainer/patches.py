"""Every lasting patch that we make to fairseq, apart from the repairs in `compat`.

They are applied when the criterions are imported. All but the last five act only in a job whose
criterion is ours.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from fairseq import checkpoint_utils, options
from fairseq.data.iterators import CountingIterator
from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from fairseq.trainer import Trainer

from ...compat.older import class_if_any
from ..model import blank_padding, block_repeats
from .hooks import TrainerHooks, hooks_of, told_updates
from .other_commands import refuse_flags_in_inference, take_named_criterion

HubertCtc = class_if_any("fairseq.models.hubert.hubert_asr.HubertCtc")


class Patch(NamedTuple):
    owner: Any
    name: str
    stand_in: Callable[..., Any]
    """Takes the original function, and then its arguments."""
    purpose: str

    @property
    def target(self) -> str:
        return f"{self.owner.__name__.rpartition('.')[2]}.{self.name}"


def _of_trainer(trainer: Trainer, *_: Any, **__: Any) -> TrainerHooks | None:
    return hooks_of(trainer.get_criterion())


def _of_new_trainer(
    _trainer: Any, cfg: Any, task: Any, model: Any, criterion: Any, *_: Any, **__: Any
) -> TrainerHooks | None:
    TrainerHooks.latest = lambda: None
    return hooks_of(criterion)


def _of_second_argument(cfg: Any, trainer: Any, *_: Any, **__: Any) -> TrainerHooks | None:
    return _of_trainer(trainer) if isinstance(trainer, Trainer) else None


def _of_latest_trainer(*_: Any) -> TrainerHooks | None:
    return TrainerHooks.latest()


def _to(method: Callable[..., Any], find: Callable[..., TrainerHooks | None] = _of_trainer) -> Any:
    def stand_in(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hooks = find(*args, **kwargs)
        if hooks is None:
            return original(*args, **kwargs)
        return method(hooks, original, *args, **kwargs)

    return stand_in


def _remember_updates(original: Callable[..., None], model: Any, num_updates: int) -> None:
    told_updates[model] = num_updates
    original(model, num_updates)


_PATCHES = (
    Patch(
        Trainer,
        "__init__",
        _to(TrainerHooks.attach, _of_new_trainer),
        "refuses idle flags, maximises a score, and fits --ddp-backend to the criterion",
    ),
    Patch(
        Trainer,
        "begin_epoch",
        _to(TrainerHooks.begin_epoch),
        "checks the job before its first update, and notes the epoch",
    ),
    Patch(
        Trainer,
        "get_train_iterator",
        _to(TrainerHooks.train_iterator),
        "follows the loader's random streams, so that a resumed run gets the same",
    ),
    Patch(
        Trainer,
        "train_step",
        _to(TrainerHooks.train_step),
        "fills self.step, and watches the update",
    ),
    Patch(
        Trainer, "valid_step", _to(TrainerHooks.valid_step), "fills self.step, on a second try too"
    ),
    Patch(
        Trainer,
        "_prepare_sample",
        _to(TrainerHooks.prepare_sample),
        "marks micro-batches and dummies, and keeps the targets on the host too",
    ),
    Patch(
        Trainer,
        "_log_oom",
        _to(TrainerHooks.out_of_memory),
        "stops the run if skipping the batch would leave other ranks waiting",
    ),
    Patch(
        Trainer,
        "_aggregate_logging_outputs",
        _to(TrainerHooks.sync),
        "gives all ranks the same statistics, and averages gradients that DDP did not see",
    ),
    Patch(
        Trainer,
        "clip_grad_norm",
        _to(TrainerHooks.clip_grad_norm),
        "leaves out an update in which every rank ran out of memory",
    ),
    Patch(Trainer, "_reduce_and_log_stats", _to(TrainerHooks.log_update), "logs gnorm_<term>"),
    Patch(
        Trainer,
        "consolidate_optimizer",
        _to(TrainerHooks.consolidate_optimizer),
        "leaves out crash.pt where one rank cannot write it alone",
    ),
    Patch(
        Trainer,
        "save_checkpoint",
        _to(TrainerHooks.write_checkpoint),
        "adds the criterion's stored state",
    ),
    Patch(
        Trainer,
        "state_dict",
        _to(TrainerHooks.state_dict),
        "keeps a fine-tuned HuBERT's encoder in its checkpoint",
    ),
    Patch(
        Trainer,
        "load_checkpoint",
        _to(TrainerHooks.load_checkpoint),
        "restores that state, and minds changed dictionaries",
    ),
    Patch(
        checkpoint_utils,
        "save_checkpoint",
        _to(TrainerHooks.save_checkpoint, _of_second_argument),
        "gathers the ranks' random streams, and warns of a statistic that has had no value",
    ),
    Patch(
        CountingIterator,
        "__next__",
        _to(TrainerHooks.next_batch, _of_latest_trainer),
        "times the wait for data",
    ),
    Patch(
        BaseFairseqModel,
        "set_num_updates",
        _remember_updates,
        "remembers the update count, for use outside the trainer",
    ),
    Patch(
        options,
        "parse_args_and_arch",
        refuse_flags_in_inference,
        "refuses our flags under a command that builds no criterion",
    ),
    Patch(
        checkpoint_utils,
        "overwrite_args_by_name",
        take_named_criterion,
        "lets fairseq-validate take a criterion of ours in place of the checkpoint's",
    ),
    # These change what is generated, so they are no repairs, which reach jobs without us too.
    Patch(SequenceGenerator, "__init__", block_repeats, "makes --no-repeat-ngram-size work"),
    Patch(HubertCtc, "get_logits", blank_padding, "keeps decoders from reading padded frames"),
)
PATCHES = tuple(patch for patch in _PATCHES if hasattr(patch.owner, patch.name))
"""An older copy of fairseq lacks some of the targets."""


def _patched(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return stand_in(original, *args, **kwargs)

    return patched


@cache
def apply_patches() -> None:
    for owner, name, stand_in, _ in PATCHES:
        setattr(owner, name, _patched(getattr(owner, name), stand_in))

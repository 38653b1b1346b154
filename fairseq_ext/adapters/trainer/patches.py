"""Every lasting patch that we make to fairseq, apart from the repairs in `compat`.

They are applied when the criterions are imported. All but the last five act only in a job whose
criterion is ours, or has a `fused_` name.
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
    """Takes the original function, and then its arguments. Its docstring says what it is for."""
    hooks: Callable[..., TrainerHooks | None] | None = None
    """From those arguments, the hooks whose method `stand_in` is, if the job has any."""

    @property
    def target(self) -> str:
        return f"{self.owner.__name__.rpartition('.')[2]}.{self.name}"


def _of_trainer(*args: Any, **_: Any) -> TrainerHooks | None:
    trainer = next((x for x in args[:2] if isinstance(x, Trainer)), None)
    return trainer and hooks_of(trainer.get_criterion())


def _of_new_trainer(
    _trainer: Any, cfg: Any, task: Any, model: Any, criterion: Any, *_: Any, **__: Any
) -> TrainerHooks | None:
    TrainerHooks.latest = lambda: None
    return hooks_of(criterion)


def _remember_updates(original: Callable[..., None], model: Any, num_updates: int) -> None:
    """Remembers the update count, for use outside the trainer."""
    told_updates[model] = num_updates
    original(model, num_updates)


_IN_THE_TRAINER: dict[str, Callable[..., Any]] = {
    "begin_epoch": TrainerHooks.begin_epoch,
    "get_train_iterator": TrainerHooks.train_iterator,
    "train_step": TrainerHooks.train_step,
    "valid_step": TrainerHooks.valid_step,
    "_prepare_sample": TrainerHooks.prepare_sample,
    "_log_oom": TrainerHooks.out_of_memory,
    "_aggregate_logging_outputs": TrainerHooks.sync,
    "clip_grad_norm": TrainerHooks.clip_grad_norm,
    "_reduce_and_log_stats": TrainerHooks.log_update,
    "consolidate_optimizer": TrainerHooks.consolidate_optimizer,
    "save_checkpoint": TrainerHooks.write_checkpoint,
    "state_dict": TrainerHooks.state_dict,
    "load_checkpoint": TrainerHooks.load_checkpoint,
}
_PATCHES = (
    Patch(Trainer, "__init__", TrainerHooks.attach, _of_new_trainer),
    *(Patch(Trainer, name, method, _of_trainer) for name, method in _IN_THE_TRAINER.items()),
    Patch(checkpoint_utils, "save_checkpoint", TrainerHooks.save_checkpoint, _of_trainer),
    Patch(CountingIterator, "__next__", TrainerHooks.next_batch, lambda _: TrainerHooks.latest()),
    Patch(BaseFairseqModel, "set_num_updates", _remember_updates),
    Patch(options, "parse_args_and_arch", refuse_flags_in_inference),
    Patch(checkpoint_utils, "overwrite_args_by_name", take_named_criterion),
    # These change what is generated, so they are no repairs, which reach jobs without us too.
    Patch(SequenceGenerator, "__init__", block_repeats),
    Patch(HubertCtc, "get_logits", blank_padding),
)
PATCHES = tuple(patch for patch in _PATCHES if hasattr(patch.owner, patch.name))
"""An older copy of fairseq lacks some of the targets."""


def _patched(patch: Patch) -> Callable[..., Any]:
    original = getattr(patch.owner, patch.name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if patch.hooks is None:
            return patch.stand_in(original, *args, **kwargs)
        if (hooks := patch.hooks(*args, **kwargs)) is None:
            return original(*args, **kwargs)
        return patch.stand_in(hooks, original, *args, **kwargs)

    return patched


@cache
def apply_patches() -> None:
    for patch in PATCHES:
        setattr(patch.owner, patch.name, _patched(patch))

"""What fairseq's trainer calls in a job whose criterion is ours, or has a `fused_` name.

Each method that takes `original` stands in for the function of fairseq's that `patches.py` names.
"""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Protocol
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from fairseq import checkpoint_utils
from fairseq.data.iterators import GroupedIterator
from fairseq.trainer import Trainer
from torch import nn

from ...compat.checkpoints import editing_loaded
from ...compat.older import is_fsdp
from ..model import has_checkpointed_layers, match_units, store_hubert_encoder, uncompiled, unwrap
from . import data_parallel, preflight
from .direction import maximize_if_due
from .host_copies import HostCopies
from .progress import Progress
from .step import Step
from .stored import StoredState
from .term_faults import TermFaults, non_finite
from .term_gradients import TermGradients

logger = logging.getLogger(__name__)

Output = dict[str, Any]
Original = Callable[..., Any]
BESIDE = "_fairseq_ext"
"""The attribute in which someone else's criterion has the likelihood that stands for it."""

told_updates: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
"""Outside the trainer, as in fairseq-validate or a user's loop, only the model is told."""


class Needs(Protocol):
    """What a criterion declares of itself."""

    communicates: bool
    dynamic_graph: bool
    obstacle_to_sharding: str | None

    def _check_flags(self, trainer: Trainer) -> None: ...

    def _begin(self, trainer: Trainer) -> None: ...

    def _stored_config(self, job: Any) -> Any: ...

    def around_update(self, update: Callable[[], Output | None]) -> Output | None: ...


class Statistics(Protocol):
    def sum_over_ranks(
        self,
        outputs: Sequence[Output],
        device: torch.device,
        group: dist.ProcessGroup,
        add_up: Callable[[list[Output]], tuple[list[Output], Any]],
        can_be_summed: bool,
    ) -> tuple[list[Output], Any]: ...

    def maximizes(self, key: str) -> bool: ...

    def resumed(self) -> None: ...

    def warn_of_missing(self) -> None: ...


def num_updates(model: Any) -> int:
    hooks = TrainerHooks.latest()
    if hooks is not None and hooks.in_step:
        return hooks.step.num_updates
    return told_updates.get(uncompiled(unwrap(model)), 0)


class TrainerHooks:
    """A criterion's parts, which the trainer drives. Without a trainer they stay idle."""

    latest: ClassVar[Callable[[], TrainerHooks | None]] = staticmethod(lambda: None)
    """That of the process's newest trainer, for the callers that are handed no trainer."""

    def __init__(self, statistics: Statistics) -> None:
        self.step, self.stored, self.progress = Step(), StoredState(), Progress()
        self.statistics, self.on_host = statistics, HostCopies()
        self.monitor: Callable[[Trainer, Callable[[], Output | None]], Output | None] | None = None
        self.gradients, self.faults = TermGradients(), TermFaults()
        self.bypasses_ddp = False
        self.in_step = False
        self._names: dict[nn.Module, str] = {}
        self._bypassed = data_parallel.BypassedGradients()
        self._samples: Sequence[Any] | None = None
        self._prepared = self._calls = self._failures = self._lost = 0
        self._begun = self._synced = self._nothing_learned = False

    @contextmanager
    def call(self, model: Any) -> Iterator[None]:
        """Around each call of the criterion."""
        step = self.step
        step.sub_model = self._names.get(model, "")
        if not self.in_step and (count := num_updates(model)) != step.num_updates:
            step.num_updates, step._call = count, 0
        yield
        step._call += 1
        self._calls += 1

    def attach(self, original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Refuses idle flags, maximises a score, and fits --ddp-backend to the criterion."""
        original(trainer, *args, **kwargs)
        TrainerHooks.latest = ref(self)
        model = trainer.get_model()
        names = uncompiled(unwrap(model)).named_modules()
        self._names = {module: name for name, module in names}
        self.step._seed = trainer.cfg.common.seed
        self.stored.describe(trainer.task)
        parts = _our_criterions(trainer)
        own = [vars(part)["_hooks"] for part in parts]
        for part in parts:
            self.gradients.every = self.gradients.every or vars(part)["_hooks"].gradients.every
            vars(part)["_hooks"] = self
            part._check_flags(trainer)
        maximize_if_due(trainer.cfg, lambda key: any(x.statistics.maximizes(key) for x in own))
        self.gradients.refuse_if_unsuited(trainer)
        more_backward_passes = self.gradients.every and has_checkpointed_layers(model)
        if more_backward_passes or any(part.dynamic_graph for part in parts):
            self.bypasses_ddp = data_parallel.allow_dynamic_graph(trainer)
        if is_fsdp(trainer):
            vars(trainer).setdefault("_amp_retries", 0)  # fairseq sets it for other back ends only
            obstacle = next(filter(None, (part.obstacle_to_sharding for part in parts)), None)
            data_parallel.refuse_if_unshardable(trainer, obstacle)

    @contextmanager
    def _stepping(self, trainer: Trainer, samples: Sequence[Any] | None) -> Iterator[None]:
        TrainerHooks.latest = ref(self)
        self.step.num_updates, self._samples = trainer.get_num_updates(), samples
        self.in_step, self._synced, self._nothing_learned = True, False, False
        self._prepared = self._calls = self._failures = self._lost = 0
        try:
            yield
        finally:
            self.in_step, self.step.micro_batch, self.step.is_dummy_batch = False, 0, False

    def train_iterator(
        self, original: Original, trainer: Trainer, *args: Any, **kwargs: Any
    ) -> Any:
        """Follows the loader's random streams, so that a resumed run gets the same."""
        return self.stored.streams.follow(trainer, partial(original, trainer, *args, **kwargs))

    def begin_epoch(self, original: Original, trainer: Trainer, epoch: int) -> None:
        """Checks the job before its first update, and notes the epoch."""
        self.progress.epoch = epoch
        if not self._begun:
            self._begun = True
            self.stored.streams.begin()
            preflight.check_data(trainer)
            preflight.note_weights(trainer.task, self.stored.data)
            for part in _our_criterions(trainer):
                part._begin(trainer)
        original(trainer, epoch)

    def next_batch(self, original: Original, iterator: Any) -> Any:
        """Times the wait for data."""
        started = time.perf_counter()
        batch = original(iterator)
        if isinstance(iterator, GroupedIterator):  # only training groups its batches
            progress = self.progress
            progress.data_wait = time.perf_counter() - started
            progress.done_in_epoch, progress.updates_per_epoch = iterator.n, len(iterator)
        return batch

    def train_step(
        self, original: Original, trainer: Trainer, samples: Any, *args: Any, **kwargs: Any
    ) -> Output | None:
        """Fills self.step, and watches the update."""
        update = partial(original, trainer, samples, *args, **kwargs)
        if self.monitor is not None:
            update = partial(self.monitor, trainer, update)
        update = partial(_ours(trainer.get_criterion()).around_update, update)
        if self.gradients.every:
            self.gradients.begin_update(trainer)
        losses = self.faults.losses = []
        try:
            with (
                self._stepping(trainer, samples),
                self.stored.streams.updating(samples),
                self._bypassed.watching(trainer.model),
            ):
                result = update()
        except FloatingPointError as error:
            if problem := non_finite(losses):
                raise FloatingPointError(f"{problem}; {error}") from error
            raise
        finally:
            self.faults.losses = None
        if result is None and (problem := non_finite(losses)):
            logger.warning(problem)
        return result

    def valid_step(
        self, original: Original, trainer: Trainer, sample: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Fills self.step, on a second try too."""
        # Out of memory, the trainer tries again with the batch that stood in for an empty one.
        sample = {} if self.in_step and self.step.is_dummy_batch else sample
        with self._stepping(trainer, None):
            return original(trainer, sample, *args, **kwargs)

    def prepare_sample(
        self, original: Original, trainer: Trainer, sample: Any, is_dummy: bool = False
    ) -> tuple[Any, bool]:
        """Marks micro-batches and dummies, and keeps the targets on the host too."""
        if is_dummy or not self.in_step:  # with `is_dummy`, the trainer is calling itself
            return original(trainer, sample, is_dummy)
        step, samples = self.step, self._samples or ()
        # After bad gradients the trainer goes through the update's batches again.
        step.micro_batch, step._call = self._prepared % max(1, len(samples)), 0
        self._prepared += 1
        prepared, step.is_dummy_batch = original(trainer, sample)
        self.on_host.remember(sample, prepared)
        # When a rank's last micro-batch is a dummy, the trainer drops the sample size and log of
        # its real ones too, yet keeps their gradients. Our `forward` zeroes a dummy itself, but
        # some tasks never call it.
        return prepared, step.is_dummy_batch and not (any(samples) and self._calls)

    def out_of_memory(self, original: Original, trainer: Trainer, error: Exception) -> None:
        """Stops the run if skipping the batch would leave other ranks waiting."""
        # Unless this raises, the trainer drops a training batch, or retries a validation batch.
        original(trainer, error)
        micro_batch, samples = self.step.micro_batch, self._samples or ()
        obstacle = data_parallel.obstacle_to_skipping(
            trainer,
            any(part.communicates for part in _our_criterions(trainer)),
            training=bool(samples),
            last_micro_batch=micro_batch == len(samples) - 1,
        )
        if obstacle and not self._synced:
            raise RuntimeError(
                f"{error} (This batch cannot be skipped, since the other ranks would wait for it: "
                f"{obstacle}. Lower --max-tokens or --batch-size.)"
            ) from error
        # The trainer is about to zero the gradients of the earlier micro-batches too.
        self._lost, self._failures = micro_batch - self._failures, self._failures + 1
        self.gradients.drop()

    def sync(
        self,
        original: Original,
        trainer: Trainer,
        outputs: list[Output],
        *extras: Any,
        ignore: bool = False,
    ) -> Any:
        """Gives all ranks the same statistics, and averages gradients that DDP did not see."""
        # Tensors and plain numbers are sent apart, so ranks must not differ in that either.
        numbers = [float(extra) for extra in extras]
        lost, own = outputs[: self._lost], [] if ignore else outputs[self._lost :]
        own = [output for output in own if output]
        if lost and not ignore:
            numbers[0] -= sum(float(output.get("sample_size", 0)) for output in lost)
        result = self.statistics.sum_over_ranks(
            own,
            trainer.device,
            trainer.data_parallel_process_group,
            lambda summable: original(trainer, summable, *numbers),
            type(trainer.task).logging_outputs_can_be_summed(trainer.get_criterion()),
        )
        self._bypassed.average()
        self._synced = True
        if self._samples:
            sample_size, failures, *_ = result[1]
            self._nothing_learned = bool(failures) and not sample_size
        return result

    def clip_grad_norm(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Leaves out an update in which every rank ran out of memory."""
        if self._nothing_learned:
            # The one way in which the trainer leaves an update out. The loss scale stays as it is.
            raise OverflowError("or rather none is left, since every rank ran out of memory")
        return original(*args, **kwargs)

    def log_update(
        self, original: Original, trainer: Trainer, outputs: Any, size: Any, *args: Any, **more: Any
    ) -> Any:
        """Logs gnorm_<term>."""
        if self._samples:
            self.gradients.log(trainer, size)
        return original(trainer, outputs, size, *args, **more)

    def consolidate_optimizer(self, original: Original, trainer: Trainer) -> None:
        """Leaves out crash.pt where one rank cannot write it alone."""
        error = sys.exc_info()[1]
        sharded = is_fsdp(trainer) or trainer.cfg.distributed_training.zero_sharding != "none"
        # The trainer wants to write crash.pt, for which the other ranks would have to join in.
        sharded = sharded and trainer.data_parallel_world_size > 1
        if error and sharded and self.in_step and not self._synced:
            raise error
        original(trainer)

    def write_checkpoint(
        self, original: Original, trainer: Trainer, filename: str, extra_state: Any, *more: Any
    ) -> Any:
        """Adds the criterion's stored state."""
        return original(trainer, filename, {**extra_state, **self.stored.entries(trainer)}, *more)

    def state_dict(self, original: Original, trainer: Trainer) -> Any:
        """Keeps a fine-tuned HuBERT's encoder in its checkpoint, and leaves unused flags out."""
        state = original(trainer)
        store_hubert_encoder(state, uncompiled(unwrap(trainer.get_model())))
        if state.get("cfg") is not None:
            for part in _our_criterions(trainer):
                state["cfg"] = part._stored_config(state["cfg"])
        return state

    def save_checkpoint(
        self,
        original: Original,
        cfg: Any,
        trainer: Trainer,
        epoch_itr: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Gathers the ranks' random streams, and warns of a statistic that has had no value."""
        # Every run comes here, at the latest at its end, and by then has usually validated.
        self.statistics.warn_of_missing()
        if not cfg.no_save:
            self.stored.gather(trainer, epoch_itr)
        return original(cfg, trainer, epoch_itr, *args, **kwargs)

    def _fit_for_fine_tuning(self, task: Any, state: dict[str, Any]) -> None:
        changed = self.stored.changed_dictionaries(state["extra_state"])
        if not match_units(state, task) and changed:
            logger.warning(
                f"the checkpoint was trained with another {changed}, so its rows now stand for "
                "other words or labels"
            )

    def load_checkpoint(
        self,
        original: Original,
        trainer: Trainer,
        filename: str,
        reset_optimizer: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Restores that state, and minds changed dictionaries."""
        load = partial(original, trainer, filename, reset_optimizer, *args, **kwargs)
        if reset_optimizer:
            with editing_loaded(partial(self._fit_for_fine_tuning, trainer.task)):
                return load()
        try:
            extra_state = load()
        except Exception as error:
            # A dictionary of another size fails there first, as a matter of architecture.
            if "architectures match" in str(error):
                state = checkpoint_utils.load_checkpoint_to_cpu(filename)
                self.stored.check(state["extra_state"], filename)
            raise
        self.stored.check(extra_state or {}, filename)
        _check_same_update(trainer, filename)
        self.statistics.resumed()
        if extra_state and trainer.get_num_updates():
            self.stored.restore(trainer, extra_state, meters=not kwargs.get("reset_meters"))
        limits = trainer.cfg.optimization
        if 0 < limits.max_update <= trainer.get_num_updates():
            # fairseq looks at --max-update only after an update, but at this one before.
            logger.info(f"{filename} has reached --max-update, so there is nothing left to train")
            limits.max_epoch = -1
        return extra_state


def _check_same_update(trainer: Trainer, filename: str) -> None:
    """With a file per rank, a run may have been killed when only some of them were written."""
    if is_fsdp(trainer) and trainer.data_parallel_world_size > 1:
        count = trainer.get_num_updates()
        bounds = torch.tensor([count, -count], device=trainer.device)
        dist.all_reduce(bounds, dist.ReduceOp.MAX, trainer.data_parallel_process_group)
        if bounds.sum():
            raise ValueError(
                f"{filename} and the other ranks' shards are from different updates "
                f"({-int(bounds[1])} to {int(bounds[0])}); give an earlier, complete set as "
                "--restore-file"
            )


def _ours(criterion: Any) -> Any:
    """The criterion if it is ours, or else the one that stands for it, if any does."""
    if isinstance(getattr(criterion, "_hooks", None), TrainerHooks):
        return criterion
    return getattr(criterion, BESIDE, None)


def hooks_of(criterion: object) -> TrainerHooks | None:
    return getattr(_ours(criterion), "_hooks", None)


def _our_criterions(trainer: Trainer) -> list[Needs]:
    """The trainer's, and those inside it."""
    parts = (
        x for part in trainer.get_criterion().modules() for x in (part, vars(part).get(BESIDE))
    )
    return [part for part in parts if part is not None and _ours(part) is part]

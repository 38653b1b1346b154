"""A tiny real fairseq job, built in this process, and what its criterion makes of some batches."""

from __future__ import annotations

import copy
import io
import random
import shlex
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics
from fairseq.trainer import Trainer
from torch import Tensor, nn

_SIZES = {"layers": 1, "embed-dim": 16, "ffn-embed-dim": 32, "attention-heads": 2}
_BOTH = " ".join(
    f"--{side}-{key} {n}" for side in ("encoder", "decoder") for key, n in _SIZES.items()
)
MODELS = (
    f"--arch transformer {_BOTH}",
    "--arch lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16",
)
# An update then is the gradient itself. The user's own flags come later, and win.
_TRAINING = "--cpu --optimizer sgd --lr 1 --batch-size 8 --ddp-backend legacy_ddp"
_LENGTHS = (6, 2, 8, 3, 5)


def write_text(folder: Path) -> Path:
    """For translation, and for language models, masked or not."""
    words, generator = [f"w{number}" for number in range(20)], random.Random(0)
    for name in ("dict", "dict.src", "dict.tgt"):
        (folder / f"{name}.txt").write_text("".join(f"{word} 1\n" for word in words))
    for name, step in (("train", 1), ("train.src-tgt.src", 1), ("train.src-tgt.tgt", -1)):
        lines = (" ".join(generator.choices(words, k=length)) for length in _LENGTHS[::step])
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return folder


def _seed() -> None:
    torch.default_generator.manual_seed(0)
    np.random.seed(0)


def _parse(words: list[str]) -> Any:
    with redirect_stderr(io.StringIO()) as printed:
        try:
            return options.parse_args_and_arch(options.get_training_parser(), words)
        except SystemExit:
            problem = printed.getvalue().rpartition("error: ")[2].strip()
    raise ValueError(
        f"fairseq refuses these flags: {problem}. Import the modules that register your criterion "
        "and your model first, or give user_dir"
    )


def _switch_dropout_off(model: nn.Module) -> None:
    """It would differ between batches of different shapes."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and "Drop" in type(module).__name__)
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)


class Outcome(NamedTuple):
    """`numbers` are the loss and the `sample_size`; `changes` are of the weights, by name."""

    numbers: dict[str, Any]
    changes: dict[str, Tensor]
    log: dict[str, Any]
    kind: str = "the gradient"


class Call(NamedTuple):
    before: Any
    sample: Any
    random_state: Tensor


class Job:
    def __init__(self, data: str, flags: str, num_updates: int) -> None:
        self.data, self.flags, self.num_updates = data, flags, num_updates
        self.cfg = convert_namespace_to_omegaconf(
            _parse([data, *shlex.split(f"{_TRAINING} {flags}")])
        )
        self.cfg.distributed_training.distributed_world_size = 1
        self.task = tasks.setup_task(self.cfg.task)
        _seed()
        self.model = self.task.build_model(self.cfg.model)
        _switch_dropout_off(self.model)
        self.model.set_num_updates(num_updates)
        self.criterion()  # it may have the data marked as it is loaded
        self.task.load_dataset(self.cfg.dataset.train_subset, combine=True, epoch=1)
        self.dataset = self.task.dataset(self.cfg.dataset.train_subset)
        self.dataset.ordered_indices()  # some have no items until then
        self.items = [self.dataset[row] for row in range(min(len(_LENGTHS), len(self.dataset)))]
        if "net_input" not in self.batch():
            raise ValueError(
                f"{type(self.task).__name__} does not hand its batches to the criterion as they "
                "are; check the criterion under a task that does, such as translation"
            )

    def criterion(self) -> Any:
        """A new one each time, so that no state or noise carries over."""
        _seed()
        return self.task.build_criterion(self.cfg.criterion)

    def batch(self, rows: slice = slice(None), **options: Any) -> Any:
        return self.dataset.collater(copy.deepcopy(self.items[rows]), **options)

    def gradients(self, loss: Tensor, criterion: nn.Module | None = None) -> dict[str, Tensor]:
        own = () if criterion is None else criterion.named_parameters("criterion")
        weights = {k: x for k, x in (*self.model.named_parameters(), *own) if x.requires_grad}
        if not loss.requires_grad:
            return {}
        found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        return {name: x for name, x in zip(weights, found, strict=True) if x is not None}

    def run(
        self,
        batches: Sequence[Any],
        training: bool,
        prepare: Callable[[Any], object] = lambda criterion: None,
    ) -> Outcome:
        """By the task's own steps, which may add to a batch, as a non-autoregressive one does."""
        criterion, learned = self.criterion().train(training), list[Tensor]()
        prepare(criterion)
        step, more = self.task.valid_step, ()
        if training:
            optimizer = SimpleNamespace(backward=learned.append)
            step, more = self.task.train_step, (optimizer, self.num_updates)  # type: ignore[assignment]
        losses, sizes, logs = zip(
            *(step(x, self.model, criterion, *more) for x in batches), strict=True
        )
        with metrics.aggregate(new_root=True) as meters:
            type(criterion).reduce_metrics(list(logs))
        loss = torch.stack(learned or losses).sum()
        numbers = {"the loss": loss.detach(), "sample_size": sum(sizes)}
        return Outcome(numbers, self.gradients(loss, criterion), meters.get_smoothed_values())

    def calls(self, training: bool) -> list[Call]:
        """Those of the criterion, as the task makes them for one batch."""
        calls, batch = list[Call](), self.batch()

        def note(_: Any, args: Any) -> None:
            calls.append(Call(copy.deepcopy(args[1]), args[1], torch.get_rng_state()))

        self.run([batch], training, lambda criterion: criterion.register_forward_pre_hook(note))
        return calls

    def adds_noise(self) -> bool:
        calls = self.calls(training=True)
        self.criterion()
        return any(not call.random_state.equal(torch.get_rng_state()) for call in calls[:1])

    def update(self, batches: Sequence[Any]) -> Outcome:
        """By fairseq's trainer, after which the model is as it was. An empty batch is a dummy."""
        criterion = self.criterion()
        both = nn.ModuleDict({"model": self.model, "criterion": criterion})
        before = copy.deepcopy(both.state_dict())
        with metrics.aggregate(new_root=True):
            trainer = Trainer(copy.deepcopy(self.cfg), self.task, self.model, criterion)
            trainer.reset_dummy_batch(self.batch())
            trainer.set_num_updates(self.num_updates)
            log = dict(trainer.train_step(list(batches)) or {})
        changes = {
            name: value - before[name]
            for name, value in both.state_dict().items()
            # fairseq leaves the buffer `_float_tensor` uninitialised.
            if value.dtype != torch.bool and not name.endswith("_float_tensor")
        }
        nn.Module.load_state_dict(both, before)
        self.model.zero_grad()
        self.model.set_num_updates(self.num_updates)
        log = {key: None if x is None else float(x) for key, x in log.items()}
        return Outcome({"sample_size": log.pop("sample_size", None)}, changes, log, "the update")

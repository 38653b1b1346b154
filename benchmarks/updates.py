"""fairseq's trainer, built as `fairseq-train` builds it, to take updates one at a time."""

from __future__ import annotations

from typing import Any

import torch

from examples.commands import USER_DIR, arguments


class Skipped(Exception):
    """The trainer left an update out, which would flatter its time."""


class Updates:
    """Each call is one whole update. The same flags give the same weights and batches."""

    def __init__(self, *flags: object, device: str = "cpu") -> None:
        """`device` is where the weights are drawn."""
        from fairseq import options, tasks
        from fairseq.dataclass.utils import convert_namespace_to_omegaconf

        usual = "--optimizer adam --lr 1e-4 --num-workers 0 --distributed-world-size 1"
        words = arguments("--user-dir", USER_DIR, usual, *flags)
        args = options.parse_args_and_arch(options.get_training_parser(), words)
        cfg = convert_namespace_to_omegaconf(args)
        torch.manual_seed(1)
        task = tasks.setup_task(cfg.task)
        self.trainer = self._build_trainer(cfg, task, torch.device(device))
        self._batches = self.trainer.get_train_iterator(epoch=1).next_epoch_itr()
        self.tokens: list[int] = []

    def _build_trainer(self, cfg: Any, task: Any, device: torch.device) -> Any:
        from fairseq.trainer import Trainer

        with device:
            model = task.build_model(cfg.model)
        return Trainer(cfg, task, model, task.build_criterion(cfg.criterion))

    def __call__(self, update_freq: int = 1) -> dict[str, Any]:
        from fairseq.logging import metrics

        batches = [next(self._batches) for _ in range(update_freq)]
        self.tokens.append(sum(batch.get("ntokens", 0) for batch in batches))
        with metrics.aggregate("train_inner"):
            if (log := self.trainer.train_step(batches, raise_oom=True)) is None:
                raise Skipped
        return dict(log)

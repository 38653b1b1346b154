"""The cross-entropy of the model's first output at the masked positions."""

from dataclasses import dataclass

from omegaconf import II

from .. import Task
from .tokens import DropWorstConfig, Tokens


@dataclass
class MaskedLmConfig(DropWorstConfig):
    # A key of the stock config, which has no effect here.
    tpu: bool = II("common.tpu")


class MaskedLm(Tokens):
    def __init__(self, cfg: MaskedLmConfig, task: Task) -> None:
        super().__init__(cfg, task)
        self.head_options["masked_lm"] = True

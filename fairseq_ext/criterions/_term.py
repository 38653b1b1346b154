"""A term, and the terms that a single function makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from math import inf
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..adapters.heads import Plan
from ..adapters.protocols import Task
from ..functional import RowLoss
from ..metrics import Statistic
from ._base import Values
from ._batch import Batch, FusedLoss, Total
from ._flags import flag, own_fields

TERMS: dict[str, type["Term"]] = {}
"""What `--loss-terms` can name."""


@dataclass
class TeacherConfig:
    teacher_path: Any = flag(None, "the teacher's checkpoint; a.pt:b.pt is an ensemble")
    teacher_data: Any = flag(None, "the teacher's data folder, if it has moved")


class Term(nn.Module):
    """A named loss beside the likelihood. For each batch: `plan`, `loss`, `scale` and `log`.

    It is a module, so its weights are trained and saved. `cfg` has its own flags.

    Attributes:
        statistics: what `log` gives the values of.
        in_validation: whether validation has it too.
        names_its_losses: whether `loss` returns a dict, each part of which is weighted and logged
            under its own name.
        communicates, dynamic_graph: as for a `Criterion`.
        weight_range: the weights that it takes from --loss-weights.
    """

    config: ClassVar[type | None] = None
    statistics: ClassVar[Sequence[Statistic]] = ()
    views: ClassVar[int] = 1
    teacher: ClassVar[bool] = False
    in_validation: ClassVar[bool] = False
    names_its_losses: ClassVar[bool] = False
    communicates: ClassVar[bool] = True
    dynamic_graph: ClassVar[bool] = False
    weight_range: tuple[float, float] = (0, inf)

    def __init__(self, cfg: Any, task: Task) -> None:
        super().__init__()
        self.cfg = cfg

    @staticmethod
    def is_on(cfg: Any) -> bool:
        """Whether its own flags leave it a weight. If not, it costs no pass."""
        return True

    @staticmethod
    def is_missed(batch: Batch) -> str | None:
        """A warning, if a run that does not name this term probably should."""
        return None

    @staticmethod
    def text_flags(cfg: Any) -> Sequence[str]:
        """Which of the criterion's `generation_post_process` and `bleu_tokenize` it reads."""
        return ()

    def __str__(self) -> str:
        """Its settings, for the log."""
        names = [field.name for field in own_fields(self.config)] if self.config else []
        return ", ".join(f"{name} {getattr(self.cfg, name)}" for name in names)

    def check(self, criterion: Any) -> None:
        """Raise if it does not suit the likelihood, or another of `criterion.terms`."""

    def before_training(self, trainer: Any) -> None:
        """Called once by fairseq's trainer. Raise to refuse the job."""

    def plan(self, plan: Plan, weight: float) -> None:
        """Before the model runs. `weight` is that of --loss-weights and --loss-ramps."""

    def loss(self, batch: Batch) -> Tensor | Total | FusedLoss | Mapping[str, Any]:
        """Each sentence's loss or their sum; a `Total` that it has made itself; or a `FusedLoss`.

        That is a `functional.RowLoss`, `ViewsKL`, `TeacherKL` or `Alignments`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement loss(batch)")

    def scale(self, batch: Batch) -> float:
        """Its own factor of the loss."""
        return 1.0

    def log(self, batch: Batch, total: Any) -> Values:
        """The values of its `statistics`. `total` is the loss's sum, with no weight or scale."""
        return {}


class FunctionTerm(Term):
    """`function` takes the term's config as a second argument, if it has one."""

    function: ClassVar[Callable[..., Tensor]]
    weight_range = (-inf, inf)

    def __init__(self, cfg: Any, task: Task) -> None:
        super().__init__(cfg, task)
        function = type(self).function
        if cfg is not None:
            function = update_wrapper(partial(_with_config, function, cfg), function)
        self._function = function


def _with_config(function: Callable[..., Any], cfg: Any, argument: Any) -> Any:
    return function(argument, cfg)


class RowsTerm(FunctionTerm):
    inputs: ClassVar[Callable[[Batch], Any] | None] = None
    communicates = False

    def check(self, criterion: Any) -> None:
        if criterion.predicts == "numbers":
            raise ValueError(
                f"the term {type(self).__name__} reads logits, and --regression-target has none; "
                'register it with on="batch"'
            )

    def plan(self, plan: Plan, weight: float) -> None:
        plan.logits = True

    def loss(self, batch: Batch) -> RowLoss:
        make = type(self).inputs
        inputs = tree_map_only(Tensor, batch.positions[0].per_position, make and make(batch))
        return RowLoss(self._function, inputs)


class BatchTerm(FunctionTerm):
    dynamic_graph = True

    def plan(self, plan: Plan, weight: float) -> None:
        plan.separate = plan.states = True

    def loss(self, batch: Batch) -> Tensor:
        return self._function(batch)

"""A term, and the two values through which it meets a likelihood that it does not know."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...functional import Terms
from ...metrics import Statistic
from .. import Model, Noise, Sample, Step, Task

Values = dict[str, Any]


@dataclass
class Passes:
    """What the terms ask a likelihood to run for one batch."""

    views: int = 1
    noise: Noise | None = None
    same_masks: bool = True
    """Whether a speech model masks the same frames in both views."""
    teachers: list[Model] = field(default_factory=list)
    read: Callable[[Any], Any] | None = None
    """To be called on the model's output for the first view."""
    mask_factor: float = 1.0
    layers: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class CtcTerms(Terms):
    """With the weights of the terms that only CTC has."""

    view_share: float = 1.0
    """Each scored view's factor."""
    consistency_weight: float | None = None
    layer_weight: float = 0.0


@dataclass(frozen=True)
class Views:
    """What the likelihood got from the model."""

    scores: Sequence[Any]
    """Per view, in the likelihood's own form."""
    output: Any
    reading: Any
    """What `Passes.read` returned."""
    size_per_sentence: float = 1.0
    weights: Any = None
    """Each sentence's, `[B]`, if the data is weighted."""


class Term:
    """For each batch it asks for passes, gives its weights, and reports, in that order."""

    config: ClassVar[type]
    """Its flags. They are read only if the term is on."""
    statistics: ClassVar[Sequence[Statistic]] = ()
    in_validation: ClassVar[bool] = False

    def __init__(self, cfg: Any, task: Task) -> None:
        self.cfg = cfg

    @staticmethod
    def has_weight(cfg: Any) -> bool:
        """A term with none is left out, with the passes that it would ask for."""
        return True

    def __str__(self) -> str:
        """The weights in use, for the log."""
        raise NotImplementedError

    def ask(self, passes: Passes, model: Model, sample: Sample, step: Step) -> None:
        """Add what it needs to `passes`."""

    def weigh(self, terms: Terms, views: Views) -> Terms:
        return terms

    def report(self, values: Values, terms: Terms, views: Views) -> Values:
        """What to change in the likelihood's `values`, among which are `kl` and `teacher_kl`."""
        return {}

    def around_update(self, update: Callable[[], Any]) -> Any:
        return update()

"""One batch as the terms and the likelihood share it: what the model made of it, and its losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ..adapters.heads import CtcHead, Head, Plan
from ..adapters.model import States
from ..adapters.protocols import Model, Sample
from ..functional import ObjectiveOutput, RowLoss, Terms, linear_objective


@dataclass(frozen=True)
class ViewsKL:
    """KL(p‖q) + KL(q‖p) of the two views, at each position."""

    on_padding: bool = False
    weight: float = 1.0


@dataclass(frozen=True)
class TeacherKL:
    """T² times the `divergence` of `Terms` at temperature T, per scored view and position."""

    temperature: float = 1.0
    weight: float = 1.0
    divergence: str = "forward"


@dataclass(frozen=True)
class Alignments:
    """The CTC loss of each of `features`, which stand in for those of a CTC head."""

    features: Sequence[Tensor]
    weight: float = 1.0


K = TypeVar("K", ViewsKL, TeacherKL)
FusedLoss = RowLoss | ViewsKL | TeacherKL | Alignments
"""A loss that the likelihood makes in the same pass as its own."""


class Total(NamedTuple):
    """A loss's sum over the batch, `weighted` and `plain`."""

    weighted: Tensor
    plain: Tensor


@dataclass
class Batch:
    """What the model made of `plan.sample`, as a head for each view.

    Attributes:
        size_per_sentence: the sample size over the number of sentences.
        ctc_heads: each scored view's, if the likelihood has a CTC loss.
        teachers: a head for each.
        sentence_weights: those of the data, or None. `position_weight` has one for each position.
        reduction: "sum", or "none" for a task that asks for each token's loss.

    `output`, `encoder_states` and `decoder_states` are the first view's.
    """

    plan: Plan
    heads: Sequence[Any]
    size_per_sentence: float = 1.0
    ctc_heads: Sequence[CtcHead] = ()
    teachers: Sequence[Any] = ()
    sentence_weights: Tensor | None = None
    reduction: str = "sum"
    _states: Mapping[str, Any] = field(default_factory=dict)
    _scored_rows: int = 0

    @property
    def model(self) -> Model:
        return self.plan.model

    @property
    def sample(self) -> Sample:
        return self.plan.sample

    @property
    def output(self) -> Any:
        return self.heads[0].output

    @property
    def scored(self) -> Sequence[Any]:
        return self.heads[: self.plan.scored_views]

    @property
    def encoder_states(self) -> States:
        return self._states.get("encoder") or self._refuse("encoder")

    @property
    def decoder_states(self) -> States:
        head, values = self.heads[0], self._states.get("decoder")
        decoder: Any = getattr(self.model, "decoder", None)
        if values is not None:
            net_input = self.sample["net_input"]
            tokens = net_input.get("prev_output_tokens", net_input["src_tokens"])
            return States(values, tokens == decoder.dictionary.pad())
        if decoder is not None and isinstance(head.weight, Tensor):
            return States(head.features, head.target == decoder.dictionary.pad())
        return self._refuse("decoder")

    def _refuse(self, part: str) -> States:
        cause = "set no plan.states"
        if self.plan.states:
            cause = (
                f"{type(self.model).__name__} has no {part} that gives them as fairseq's own do; "
                "read them from batch.output"
            )
        raise ValueError(f"a term asks for the {part}'s states, but {cause}")

    @cached_property
    def positions(self) -> list[Head]:
        """The heads, with a CTC head's frames as positions."""
        return [head.frames() if isinstance(head, CtcHead) else head for head in self.heads]

    @cached_property
    def position_weight(self) -> Tensor | None:
        weights = self.sentence_weights
        return None if weights is None else self.positions[0].per_position(weights)

    def total(self, losses: Tensor) -> Total:
        """Of a loss for each sentence, or of their sum."""
        weights = self.sentence_weights if losses.dim() else None
        weighted = losses if weights is None else losses * weights
        return Total(weighted.sum(), losses.detach().sum())

    def score(
        self, losses: Mapping[str, FusedLoss], likelihood_weight: float = 0.0, **options: Any
    ) -> tuple[ObjectiveOutput, dict[str, Total]]:
        """The objective: one pass over the tiles, with the `options` of `linear_objective`.

        Returns that function's result, and the `Total` of each of `losses`.
        """
        pairs = {name: x for name, x in losses.items() if isinstance(x, ViewsKL)}
        taught = {name: x for name, x in losses.items() if isinstance(x, TeacherKL)}
        rows = {name: x for name, x in losses.items() if isinstance(x, RowLoss)}
        pair = _joined(pairs) if pairs else ViewsKL(weight=0)
        lesson = _joined(taught) if taught else TeacherKL(weight=0)
        terms = Terms(
            scored_views=self.plan.scored_views,
            kl_weight=pair.weight,
            kl_on_ignored=pair.on_padding,
            teacher_weight=lesson.weight,
            temperature=lesson.temperature,
            divergence=lesson.divergence,
            likelihood_weight=likelihood_weight,
        )
        head, may_read_all = self.positions[0], rows or options.get("token_loss")
        views = self.positions if pairs or may_read_all else self.positions[: terms.scored_views]
        teachers = self.teachers if taught or may_read_all else ()
        # A CTC teacher is read at the student's frames.
        rows_of = head.per_position if isinstance(self.heads[0], CtcHead) else lambda x: x
        result = linear_objective(
            [view.features for view in views],
            head.weight,
            head.host_target,
            bias=head.bias,
            terms=terms,
            teachers=[(rows_of(x.features), x.weight, x.bias) for x in teachers],
            row_losses=list(rows.values()),
            position_weight=self.position_weight,
            reduction=self.reduction,
            **options,
        )
        self._scored_rows, totals = result.kept, {}
        for name in (*rows, *pairs, *taught):
            loss, place = losses[name], [*rows, name].index(name)
            weighted, plain = (_sum_of(loss, place, x) for x in (result.weighted(), result))
            totals[name] = Total(loss.weight * weighted, plain)
        return result, totals


def _joined(losses: Mapping[str, K]) -> K:
    """The tiles make one KL of each kind, with the sum of their weights."""
    first, *others = (replace(loss, weight=0) for loss in losses.values())
    for setting, value in vars(first).items():
        if any(getattr(other, setting) != value for other in others):
            raise ValueError(
                f"{' and '.join(losses)} share one KL, so they need the same {setting}"
            )
    return replace(first, weight=sum(loss.weight for loss in losses.values()))


def _sum_of(loss: FusedLoss, place: int, output: ObjectiveOutput) -> Tensor:
    if isinstance(loss, TeacherKL):
        return output.teacher_kl * loss.temperature**2
    return output.kl if isinstance(loss, ViewsKL) else output.row_losses[place]

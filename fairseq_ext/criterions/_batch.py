"""One batch as the terms and the likelihood share it: first a `Plan`, and then a `Batch`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ..adapters.heads import CtcHead, Head
from ..adapters.model import States
from ..adapters.protocols import Model, Sample
from ..adapters.trainer import Noise, Step
from ..functional import ObjectiveOutput, RowLoss, Terms, linear_objective


@dataclass
class Plan:
    """How the model is to be run on `sample`, and what the likelihood weighs. Terms change it."""

    model: Model
    sample: Sample
    step: Step
    views: int = 1
    scored_views: int = 1
    noise: Noise | None = None
    same_masks: bool = True
    mask_factor: float = 1.0
    layers: Sequence[int] = ()
    separate: bool = False
    logits: bool = False
    states: bool = False
    read: Callable[[Any], Any] | None = None
    likelihood_share: float = 1.0
    view_share: float = 1.0
    last_layer_share: float = 1.0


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


FusedLoss = RowLoss | ViewsKL | TeacherKL | Alignments
"""A loss that the likelihood makes in the same pass as its own."""


class Total(NamedTuple):
    """A loss's sum over the batch, `weighted` and `plain`."""

    weighted: Tensor
    plain: Tensor


@dataclass
class Batch:
    """What the model made of `plan.sample`, as a head for each view."""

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
        cause = f"{type(self.model).__name__} has no {part} that gives them as fairseq's own do"
        raise ValueError(
            f"a term asks for the {part}'s states, but "
            + (
                f"{cause}; read them from batch.output"
                if self.plan.states
                else "set no plan.states"
            )
        )

    @cached_property
    def positions(self) -> list[Head]:
        """The heads, with a CTC head's frames as positions."""
        return [head.frames() if isinstance(head, CtcHead) else head for head in self.heads]

    @cached_property
    def position_weight(self) -> Tensor | None:
        return (
            None
            if self.sentence_weights is None
            else self.positions[0].per_position(self.sentence_weights)
        )

    def total(self, losses: Tensor) -> Total:
        """Of a loss for each sentence, or of their sum."""
        weights = self.sentence_weights if losses.dim() else None
        weighted = losses if weights is None else losses * weights
        return Total(weighted.sum(), losses.detach().sum())

    def score(
        self, losses: Mapping[str, FusedLoss], likelihood_weight: float = 0.0, **options: Any
    ) -> tuple[ObjectiveOutput, dict[str, Total]]:
        """One pass over the tiles, with the `options` of `linear_objective`."""
        pairs, taught, rows = (of_kind(losses, kind) for kind in (ViewsKL, TeacherKL, RowLoss))
        terms = Terms(
            scored_views=self.plan.scored_views,
            kl_weight=sum(loss.weight for loss in pairs.values()),
            kl_on_ignored=_shared(pairs, "on_padding", False),
            teacher_weight=sum(loss.weight for loss in taught.values()),
            temperature=_shared(taught, "temperature", 1.0),
            divergence=_shared(taught, "divergence", "forward"),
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
        self._scored_rows = result.kept

        def sums(output: ObjectiveOutput) -> dict[str, Tensor]:
            found = dict(zip(rows, output.row_losses, strict=True))
            found.update(dict.fromkeys(pairs, output.kl))
            return found | dict.fromkeys(taught, output.teacher_kl * terms.temperature**2)

        weighted, plain = sums(result.weighted()), sums(result)
        return result, {x: Total(losses[x].weight * weighted[x], plain[x]) for x in plain}


def of_kind(losses: Mapping[str, FusedLoss], kind: type) -> dict[str, Any]:
    return {name: loss for name, loss in losses.items() if isinstance(loss, kind)}


def _shared(losses: Mapping[str, Any], setting: str, default: Any) -> Any:
    values = {getattr(loss, setting) for loss in losses.values()}
    if len(values) > 1:
        raise ValueError(f"{' and '.join(losses)} share one KL, so they need the same {setting}")
    return next(iter(values), default)

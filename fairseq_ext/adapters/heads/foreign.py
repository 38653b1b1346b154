"""The heads of someone else's criterion: each view, and each teacher, is a run of its `forward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ..batches import BatchLayout, Inputs, two_views
from ..model import watching_states
from .head import Head
from .runner import Plan, of_one_kind
from .target_head import Candidate, HeadSearch
from .tokens import lined_up

Result = tuple[Tensor, Any, dict[str, Any]]
"""What a criterion returns: a loss, its sample size and its logging output."""


@dataclass(kw_only=True)
class Call(Plan):
    """One call of the criterion. `sample` is a copy of `given`, which the criterion may change.

    Attributes:
        forward: takes a model and a batch.
        deferred: takes a model and a function, which it calls with that model's logits deferred.
        wrapper: the model as the task gave it.
        results: those of each scored view.
        positions: how many the target has.
    """

    forward: Callable[[Any, Any], Result]
    deferred: Callable[..., Any]
    wrapper: Any
    given: Any
    results: list[Result] = field(default_factory=list)
    positions: int = 0
    found_states: dict[str, Any] = field(default_factory=dict)


def copied(value: Any) -> Any:
    """New dicts around the same tensors."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return {key: copied(x) for key, x in value.items()} if isinstance(value, dict) else value


def foreign_heads(
    call: Call,
    teachers: Sequence[Any],
    layout: BatchLayout,
    *,
    host: Tensor,
    pad: int,
    prefix: int,
    widths: set[int],
) -> tuple[list[Head], list[Head]]:
    """Of the views and of the teachers. `host` is the target, and `widths` as for `HeadSearch`."""
    model, sample, target = call.model, call.sample, call.sample["target"]
    shapes = {tuple(target.shape), (target.numel(),), (int((host != pad).sum()),)}
    inputs: list[Inputs] = [lambda: nullcontext(sample["net_input"])]
    if call.views == 2:
        inputs = two_views(
            model,
            sample["net_input"],
            len(target),
            layout,
            call.noise,
            separate=True,
            same_masks=call.same_masks,
        )

    def run(own: Any, wrapper: Any, batch: Any, key: Any, is_scored: bool) -> Candidate:
        search = HeadSearch(own, batch, shapes, widths, None if is_scored else key)
        forward = partial(search.run, partial(call.forward, wrapper, batch))
        result = call.deferred(own, forward, must_find=is_scored)
        if is_scored:
            call.results.append(result)
        return search.head(key)

    # The first view runs to its end, and so shows where the others can stop.
    with inputs[0](), ExitStack() as context:
        if call.states:
            call.found_states = context.enter_context(watching_states(model))
        found = [first := run(model, call.wrapper, call.given, None, True)]
    for view in inputs[1:]:
        with view() as noised:
            batch = copied({**sample, "net_input": noised})
            found.append(run(model, call.wrapper, batch, first.key, call.scored_views > 1))
    # Not under no_grad, which marks a pass that only prepares another. Teachers are frozen.
    key = None if hasattr(model, "fused_head") else first.key
    taught = [run(teacher, teacher, copied(sample), key, False).made for teacher in teachers]

    if (width := first.made.scores.shape[-1]) < min(widths) or not min(widths):
        raise ValueError(
            f"--loss-terms needs scores over the target's dictionary, and {type(model).__name__} "
            f"gives {width} classes; for a classifier, use --criterion sentence_prediction_r3f"
        )
    if first.mask is not None and first.mask.shape == target.shape:
        target = target.masked_fill(~first.mask.bool(), pad)
        host = target.cpu()
    places = (host != pad).flatten().nonzero().squeeze(1)
    call.positions = len(places)
    line_up = partial(lined_up, target=target, host=host, pad=pad, prefix=prefix, places=places)
    passes = of_one_kind([x.made for x in found])
    passes[0] = passes[0]._replace(reading=call.read and call.read(passes[0].output))
    taught = [x._replace(scores=x.scores.detach(), output=None) for x in taught]
    return line_up(call, passes), [line_up(Plan(model, sample), [x])[0] for x in taught]

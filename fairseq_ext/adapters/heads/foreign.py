"""The heads of someone else's criterion: each view, and each teacher, is a run of its `forward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fairseq.models import BaseFairseqModel
from torch import Tensor

from ...functional import shared_grids
from ..batches import BatchLayout, Inputs, two_views
from .head import Head
from .runner import Plan, built_alike, of_one_kind
from .target_head import Candidate, HeadSearch, Key
from .tokens import lined_up

Result = tuple[Tensor, Any, dict[str, Any]]
"""What a criterion returns: a loss, its sample size and its logging output."""


@dataclass(kw_only=True)
class Call(Plan):
    """One call of the criterion. `sample` is a copy of `given`, which the criterion may change.

    Attributes:
        forward: takes a model, a batch and whether its loss counts.
        deferred: takes a model and a function, which it calls with that model's logits deferred.
        wrapper: the model as the task gave it.
        results: those of each scored view.
        positions: how many the target has.
    """

    forward: Callable[..., Result]
    deferred: Callable[..., Any]
    wrapper: Any
    given: Any
    results: list[Result] = field(default_factory=list)
    positions: int = 0


def copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, dict):
        return {key: copied(part) for key, part in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def foreign_heads(
    call: Call,
    teachers: Sequence[Any],
    layout: BatchLayout,
    *,
    host: Tensor,
    pad: int,
    prefix: int,
    widths: set[int],
) -> tuple[list[Head], list[Head]] | None:
    """Of the views and of the teachers; or None, if the criterion does not make them all.

    `host` is the target, and `widths` are as for `HeadSearch`.
    """
    model, sample, target = call.model, call.sample, call.sample["target"]
    call.positions = int((host != pad).sum())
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

    def run(own: Any, wrapper: Any, batch: Any, stop_at: Key | None) -> HeadSearch:
        search = HeadSearch(own, batch, call.positions, widths, stop_at)
        forward = partial(search.run, partial(call.forward, wrapper, batch, stop_at is None))
        result = call.deferred(own, forward, must_find=stop_at is None)
        if stop_at is None:
            call.results.append(result)
        return search

    # The first view runs to its end, and so shows where the others can stop.
    with inputs[0]():
        first = run(model, call.wrapper, call.given, None).head()
    key = first.key if first else None
    others: list[Candidate | None] = []
    if call.scored_views > 1 or (key and call.views > 1):
        with inputs[1]() as noised:
            batch = copied({**sample, "net_input": noised})
            search = run(model, call.wrapper, batch, None if call.scored_views > 1 else key)
        others.append(search.again(key) if key else None)
    if first is None or any(x is None for x in others) or not _takes_the_batchs_target(model):
        return None
    for teacher in teachers:
        # Not under no_grad, which marks a pass that only prepares another. A teacher is frozen.
        others.append(run(teacher, teacher, copied(sample), first.key).again(first.key))
    passes = [x.made for x in (first, *others) if x is not None]
    if len(passes) <= len(others):
        return None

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
    views = of_one_kind(passes[: call.views])
    if len(views) > 1 and not shared_grids([x.scores for x in views], views[0].normalized):
        views = built_alike(views)
    views[0] = views[0]._replace(reading=call.read and call.read(views[0].output))
    taught = [x._replace(scores=x.scores.detach(), output=None) for x in passes[call.views :]]
    return line_up(call, views), [line_up(Plan(model, sample), [x])[0] for x in taught]


def _takes_the_batchs_target(model: Any) -> bool:
    return getattr(model.get_targets, "__func__", None) is BaseFairseqModel.get_targets

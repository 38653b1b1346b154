"""A model's scores at the target's positions, sliced as fairseq's criterions slice them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqEncoderModel
from torch import Tensor

from ...functional import to_device
from ..batches import split_views
from ..model import class_names_of, mismatch, refuse_if_unsuited, uncompiled
from .head import Head, Views, after_prefix, at_places
from .runner import Pass, Plan, Runner

_MASKED_TASKS = {"MaskedLMTask", "MultiLingualMaskedLMTask"}
_STUBS = (BaseFairseqModel.get_normalized_probs, FairseqEncoderModel.get_normalized_probs)


@cache
def _masking(task: type, model: type, encoder: type, has_decoder: bool) -> tuple[bool, bool]:
    """Whether it is a masked language model, and whether that takes `masked_tokens`."""
    refuse_if_unsuited(task)
    refuse_if_unsuited(model)
    forwards = (getattr(kind, "forward", lambda: None) for kind in (model, encoder))
    own, encoders = (inspect.signature(forward).parameters for forward in forwards)
    # RoBERTa passes it on to its encoder.
    passes_on = not has_decoder and any(x.kind == x.VAR_KEYWORD for x in own.values())
    selects = "masked_tokens" in own or (passes_on and "masked_tokens" in encoders)
    return selects or bool(_MASKED_TASKS.intersection(class_names_of(task))), selects


def log_probs_of(model: Any, output: Any) -> Tensor:
    adaptive: Any = getattr(getattr(model, "decoder", None), "adaptive_softmax", None)
    with ExitStack() as hooks:
        if hasattr(adaptive, "lsm"):
            # The adaptive softmax adds to a log-softmax in place, which breaks its backward pass.
            lsm = adaptive.lsm
            hooks.enter_context(lsm.register_forward_hook(lambda _, __, output: output.clone()))
        return model.get_normalized_probs(output, log_probs=True)


def token_heads(
    runner: Runner,
    plan: Plan,
    *,
    prefix: int = 0,
    first_output: bool = False,
    on_host: Callable[[Tensor], Tensor] = Tensor.cpu,
) -> list[Head]:
    """A head for each view. `first_output` scores that, as `masked_lm` does."""
    model, sample, net_input = plan.model, plan.sample, plan.sample["net_input"]
    dictionary = getattr(runner.task, "target_dictionary", None)
    pad, has_decoder = -100 if dictionary is None else dictionary.pad(), hasattr(model, "decoder")
    parts = runner.task, model, getattr(model, "encoder", None)
    kinds: list[type] = [type(uncompiled(part)) for part in parts]
    is_masked, selects = _masking(*kinds, has_decoder)
    if is_masked and not has_decoder:
        # `masked_lm` never asks for probabilities, so a model may have only fairseq's stubs.
        first_output |= getattr(model.get_normalized_probs, "__func__", None) in _STUBS
    places = None
    if selects:
        mask = on_host(sample["target"]) != pad
        mask[..., :prefix] = False
        places = mask.flatten().nonzero().squeeze(1)
        # As with fairseq's `masked_lm`, a batch with nothing masked goes through whole.
        if len(places):
            net_input = {**net_input, "masked_tokens": to_device(mask, sample["target"].device)}
    passes = runner.run(plan, net_input, None if first_output else partial(log_probs_of, model))
    target = model.get_targets(sample, passes[0].output)
    counts = is_masked or first_output or "ntokens" not in sample
    return lined_up(plan, passes, target, on_host(target), pad, prefix, places, counts)


def lined_up(
    plan: Plan,
    passes: Sequence[Pass],
    target: Tensor,
    host: Tensor,
    pad: int,
    prefix: int,
    places: Tensor | None,
    counts: bool = True,
) -> list[Head]:
    """`places`, on the host, are the flat positions to which the model may have kept.

    With `counts`, the sample's `ntokens` is not the number of targets.
    """
    scores, grid = [x.scores for x in passes], plan.sample.get("target", target).shape
    shape, doubled = scores[0].shape, len(passes) < plan.views
    rows = shape[:-1].numel() // (1 + doubled)
    if places is not None and len(shape) == 2 and rows == len(places):
        index = to_device(places, target.device)
        if doubled:
            scores = [scores[0][to_device(x, target.device)] for x in _views_rows(places, grid)]
        target, host, ntokens = target.flatten()[index], host.flatten()[places], len(places)
        select = partial(at_places, grid, index // grid[-1], index % grid[-1])
    elif rows != target.numel():
        raise mismatch(plan.model, tuple(shape[:-1]), tuple(target.shape))
    else:
        if doubled and len(shape) > 2 and shape[0] != 2 * grid[0]:
            raise ValueError(
                f"two views of a batch need a batch-first output with {2 * grid[0]} rows, "
                f"got shape {tuple(shape)}"
            )
        if doubled:
            scores = list(split_views([scores[0].reshape(2 * grid[0], -1, shape[-1])]))
        if doubled or shape[:-1] != target.shape:
            scores = [view.reshape(*target.shape, shape[-1]) for view in scores]
        if prefix:
            *scores, target, host = (x[:, prefix:] for x in (*scores, target, host))
        select = partial(after_prefix, grid, prefix, target.shape)
        ntokens = int((host != pad).sum()) if prefix or counts else plan.sample["ntokens"]
    views = Views(scores, passes[0].normalized)
    return [
        Head(
            views,
            index,
            output=made.output,
            reading=passes[0].reading,
            target=target,
            host_target=host,
            ntokens=ntokens,
            _select=select,
            _layer_states=made.layer_states,
        )
        for index, made in zip(range(len(scores)), (passes[0], passes[-1]), strict=False)
    ]


def _views_rows(places: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A doubled pass gives a sentence's masked positions, then its other view's, and so on."""
    sentence = places // grid[-1]
    counts = sentence.bincount(minlength=grid[0])
    first = torch.arange(len(places), device="cpu") + (counts.cumsum(0) - counts)[sentence]
    return first, first + counts[sentence]

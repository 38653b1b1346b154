"""From a model and a batch to what a loss over the vocabulary needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from fairseq.models import BaseFairseqModel, FairseqEncoderModel
from torch import Tensor

from ...functional import to_device
from ..batches import BatchLayout, NoiseFunction, as_they_are, split_views, two_views
from ..model import class_names_of, mismatch, refuse_if_unsuited, uncompiled
from .head import Head, after_prefix, at_places
from .output_layer import OutputLayerReader, ScoreOptions, on_one_projection

_MASKED_TASKS = {"MaskedLMTask", "MultiLingualMaskedLMTask"}


@cache
def _forward_parameters(module_class: type) -> Mapping[str, inspect.Parameter]:
    forward = getattr(module_class, "forward", None)
    return {} if forward is None else inspect.signature(forward).parameters


def _selects_masked_tokens(model: Any) -> bool:
    """Whether it takes `masked_tokens`, itself or, as RoBERTa does, to pass on to its encoder."""
    classes: list[type] = [type(uncompiled(x)) for x in (model, getattr(model, "encoder", None))]
    own, encoders = map(_forward_parameters, classes)
    passes_on = any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values())
    encoder_only = not hasattr(model, "decoder")
    return "masked_tokens" in own or (passes_on and encoder_only and "masked_tokens" in encoders)


def _lacks_probabilities(model: Any) -> bool:
    """`masked_lm` never asks for them, so a model written for it may have only fairseq's stubs."""
    method = getattr(model.get_normalized_probs, "__func__", None)
    stubs = (BaseFairseqModel.get_normalized_probs, FairseqEncoderModel.get_normalized_probs)
    return method in stubs and not hasattr(model, "decoder")


def _split_views(features: Tensor, sentences: int) -> tuple[Tensor, ...]:
    if features.dim() > 2 and len(features) != 2 * sentences:
        raise ValueError(
            f"two views of a batch need a batch-first output with {2 * sentences} rows, "
            f"got shape {tuple(features.shape)}"
        )
    return split_views([features.reshape(2 * sentences, -1, features.shape[-1])])


def _split_masked_views(features: Tensor, mask: Tensor, index: Tensor) -> tuple[Tensor, ...]:
    """A doubled pass gives a sentence's masked positions, then its other view's, and so on."""
    counts, sentence = mask.sum(1), index // mask.shape[1]
    first = torch.arange(len(index), device=index.device) + (counts.cumsum(0) - counts)[sentence]
    return features[first], features[first + counts[sentence]]


class HeadOptions(NamedTuple):
    """The keyword arguments of `Criterion.head`."""

    ignore_prefix_size: int
    masked_lm: bool
    logits: bool | None
    read: Callable[[Any], Any] | None


class HeadReader:
    """Reads heads for one task."""

    def __init__(self, task: Any, layout: BatchLayout) -> None:
        self._task, self._layout, self._output_layer = task, layout, OutputLayerReader(task)
        self._task_is_masked = bool(_MASKED_TASKS.intersection(class_names_of(task)))

    def __call__(
        self,
        model: Any,
        sample: Mapping[str, Any],
        options: HeadOptions,
        on_host: Callable[[Tensor], Tensor],
        *,
        views: int = 1,
        noise: NoiseFunction | None = None,
        separate: bool = False,
        same_masks: bool = False,
    ) -> list[Head]:
        """A head for each of one or two `views`."""
        refuse_if_unsuited(self._task)
        refuse_if_unsuited(model)
        net_input, prefix = sample["net_input"], options.ignore_prefix_size
        selects, mask, index = _selects_masked_tokens(model), None, None
        masked_lm = options.masked_lm or self._task_is_masked or selects
        if selects:
            mask = on_host(sample["target"]) != self._padding_idx
            mask[..., :prefix] = False
            host_index = mask.flatten().nonzero().squeeze(1)
            device = sample["target"].device
            mask, index = (to_device(x, device) for x in (mask, host_index))
            # As with fairseq's `masked_lm`, a batch with nothing masked goes through whole.
            net_input = {**net_input, "masked_tokens": mask} if len(index) else net_input
        inputs = [as_they_are(net_input)]
        if views == 2:
            how = {"separate": separate or options.read is not None, "same_masks": same_masks}
            inputs = two_views(model, net_input, len(sample["target"]), self._layout, noise, **how)
        first_output = options.masked_lm or (masked_lm and _lacks_probabilities(model))
        passes = [
            self._output_layer(model, sample, one, ScoreOptions(first_output, options.logits, read))
            for one, read in zip(inputs, (options.read, None), strict=False)
        ]
        passes = on_one_projection(passes)

        first, doubled = passes[0], len(passes) < views
        features, target = [one.features for one in passes], first.target
        host, grid = on_host(target), sample.get("target", target).shape
        rows = first.features.shape[:-1].numel() // (1 + doubled)
        if mask is not None and index is not None and features[0].dim() == 2 and rows == len(index):
            features = list(_split_masked_views(features[0], mask, index)) if doubled else features
            target, host, ntokens = target.flatten()[index], host.flatten()[host_index], len(index)
            select = partial(at_places, grid, index // mask.shape[-1], index % mask.shape[-1])
        elif rows != target.numel():
            raise mismatch(model, tuple(features[0].shape[:-1]), tuple(target.shape))
        else:
            if doubled:
                features = list(_split_views(features[0], len(sample["target"])))
            features = [view.reshape(*target.shape, view.shape[-1]) for view in features]
            if prefix:
                *features, target, host = (x[:, prefix:] for x in (*features, target, host))
            select = partial(after_prefix, grid, prefix, target.shape)
            counted = prefix or masked_lm
            ntokens = int((host != self._padding_idx).sum()) if counted else sample["ntokens"]
        return [
            Head(
                view,
                first.weight,
                first.bias,
                target,
                ntokens,
                one.output,
                first.reading,
                host,
                select,
            )
            for view, one in zip(features, (first, passes[-1]), strict=False)
        ]

    @property
    def _padding_idx(self) -> int:
        dictionary = getattr(self._task, "target_dictionary", None)
        return -100 if dictionary is None else dictionary.pad()

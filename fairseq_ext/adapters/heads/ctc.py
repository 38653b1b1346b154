"""From a model and a batch to what a CTC loss needs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models.speech_to_text import S2TTransformerModel
from fairseq.models.wav2vec import Wav2VecCtc
from torch import Tensor, nn

from ...functional import LOG_PROBS, LogProbs, to_device
from ..batches import BatchLayout, Inputs, NoiseFunction, as_they_are, split_views, two_views
from ..model import KEPT_LAYERS, framing, masking_times, reading_layers
from .head import Head, at_places
from .output_layer import OutputLayerReader, ScoreOptions, Scores, on_one_projection

logger = logging.getLogger(__name__)

# With fewer, as with letters, the logits are no larger than the features and tiles save nothing.
FEWEST_FUSED_CLASSES = 1000


@dataclass(frozen=True)
class CtcHead:
    """A batch after a CTC model's forward pass. It suits `functional.linear_ctc_loss` as it is.

    Attributes:
        features: `[B, T, D]`, the projection's input; or the model's scores if it is not fused.
        weight: `[V, D]`; or else `functional.LOG_PROBS`, or None for logits.
        bias: `[V]` or None.
        lengths: `[B]` on the CPU, each utterance's frames.
        layers: what stands for `features` at each intermediate layer that was asked for.
        output: what the model returned.
        reading: what `read` made of the first view's output, if it was given.
    """

    features: Tensor
    weight: Tensor | LogProbs | None
    bias: Tensor | None
    lengths: Tensor
    layers: Sequence[Tensor] = ()
    output: Any = None
    reading: Any = None

    def frames(self) -> Head:
        """With each unpadded frame as a position, which has no target."""
        live = torch.arange(self.features.shape[1], device="cpu") < self.lengths[:, None]
        clip, frame = to_device(live.nonzero(), self.features.device).unbind(1)
        select = partial(at_places, self.features.shape[:2], clip, frame)
        features, count = self.features[clip, frame], len(clip)
        return Head(features, self.weight, self.bias, None, count, self.output, _select=select)

    def scores(self) -> Iterator[Tensor]:
        """Each utterance's `[frames, V]` logits or log-probabilities, with no gradient."""
        for features, length in zip(self.features.detach(), self.lengths.tolist(), strict=True):
            if isinstance(self.weight, Tensor):
                bias = None if self.bias is None else self.bias.detach()
                yield F.linear(features[:length], self.weight.detach(), bias)
            else:
                yield features[:length]

    def greedy(self, blank: int) -> list[list[int]]:
        """Each utterance's likeliest class per frame, without the repeats and then the blanks."""
        best = torch.cat([scores.argmax(-1) for scores in self.scores()]).cpu()
        paths = (path.unique_consecutive().tolist() for path in best.split(self.lengths.tolist()))
        return [[unit for unit in path if unit != blank] for path in paths]


def _inherits(model: Any, base: type, *names: str) -> bool:
    methods = (getattr(getattr(model, name, None), "__func__", None) for name in names)
    return all(method is getattr(base, name) for method, name in zip(methods, names, strict=True))


def _log_probs(model: Any, output: Any) -> Tensor:
    if _inherits(model, Wav2VecCtc, "get_normalized_probs", "get_logits"):
        # It would wait for the device to overwrite padded frames, which nothing here reads.
        output = {**output, "padding_mask": None}
    return model.get_normalized_probs(output, log_probs=True)


def _lengths(model: Any, net_input: Mapping[str, Any], output: Any, scores: Tensor) -> Tensor:
    """As fairseq's `ctc` finds them. `scores` are `[T, B, ...]`."""
    if "src_lengths" in net_input:
        return net_input["src_lengths"].cpu()
    named = output[1] if isinstance(output, tuple | list) and len(output) > 1 else output
    if not isinstance(named, Mapping) or "padding_mask" not in named:
        raise ValueError(
            f"CTC needs each utterance's frames, but {type(model).__name__} returns no "
            "padding_mask and the batch has no src_lengths"
        )
    if (padding := named["padding_mask"]) is None:
        return torch.full(scores.shape[1:2], len(scores), device="cpu")
    frames = (~padding).sum(-1)
    if "source" in net_input and net_input.get("padding_mask") is not None:
        # wav2vec 2.0 takes a clip that is shorter than one frame for one as long as the batch.
        frames = frames * ((~net_input["padding_mask"]).sum(-1) >= framing(model)[0])
    return frames.cpu()


def _split(head: CtcHead) -> list[CtcHead]:
    parts = zip(
        *(split_views([x]) for x in (head.features, head.lengths, *head.layers)), strict=True
    )
    return [replace(head, features=x, lengths=n, layers=layers) for x, n, *layers in parts]


class CtcReader:
    """Reads CTC heads for one task."""

    def __init__(self, task: Any, layout: BatchLayout) -> None:
        self._task, self._layout, self._output_layer = task, layout, OutputLayerReader(task)

    def __call__(
        self,
        model: Any,
        sample: Mapping[str, Any],
        *,
        views: int = 1,
        noise: NoiseFunction | None = None,
        same_masks: bool = False,
        mask_factor: float = 1.0,
        layers: Sequence[int] = (),
        logits: bool | None = False,
        read: Callable[[Any], Any] | None = None,
        separate: bool = False,
    ) -> list[CtcHead]:
        net_input = sample["net_input"]
        if "prev_output_tokens" in net_input:
            raise ValueError(
                "CTC scores an encoder's frames, but this batch is for a decoder; use --criterion "
                "fused_label_smoothed_cross_entropy, or that with _with_ctc"
            )
        inputs = [as_they_are(net_input)]
        if views == 2:
            how = {"separate": separate or read is not None, "same_masks": same_masks}
            inputs = two_views(model, net_input, len(sample["target"]), self._layout, noise, **how)
        # Lower layers are scored by the last one's weight, so nothing may be folded into it.
        options = ScoreOptions(False, logits, None, partial(_log_probs, model), bool(layers))
        with masking_times(model, mask_factor):
            passes = [
                self._run(model, sample, one, layers, options._replace(read=own_read))
                for one, own_read in zip(inputs, (read, None), strict=False)
            ]
        runs = on_one_projection([run for run, _, _ in passes])
        heads = [
            self._head(model, run, *rest) for run, (_, *rest) in zip(runs, passes, strict=True)
        ]
        return heads if len(heads) == views else _split(heads[0])

    def _run(
        self,
        model: Any,
        sample: Mapping[str, Any],
        inputs: Inputs,
        layers: Sequence[int],
        options: ScoreOptions,
    ) -> tuple[Scores, Any, Any]:
        """With what the model was given, and the states of those `layers`."""
        states: list[Tensor] = []
        given: dict[str, Any] = {}

        @contextmanager
        def watched() -> Iterator[Mapping[str, Any]]:
            with inputs() as net_input, reading_layers(model, layers, states):
                given.update(net_input)
                yield net_input

        fuse = len(self._task.target_dictionary) >= FEWEST_FUSED_CLASSES
        return self._output_layer(model, sample, watched, options, fuse=fuse), given, states

    def _head(
        self, model: Any, run: Scores, given: Mapping[str, Any], states: list[Tensor]
    ) -> CtcHead:
        classes = len(self._task.target_dictionary)
        lengths = _lengths(model, given, run.output, run.features)
        if run.features.dim() != 3 or run.features.shape[1] != len(lengths):
            raise ValueError(
                f"CTC needs [frames, {len(lengths)}, classes] scores, but {type(model).__name__} "
                f"gives {tuple(run.features.shape)}"
            )
        if states and not isinstance(run.weight, Tensor):
            linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
            projection = next((x for x in reversed(linear) if x.out_features == classes), None)
            if projection is None or projection.in_features != states[0].shape[-1]:
                raise ValueError(
                    f"inter_ctc needs one nn.Linear from the encoder to the {classes} classes, "
                    f"which {type(model).__name__} lacks"
                )
            outputs = ({**run.output, "encoder_out": projection(state)} for state in states)
            states = [_log_probs(model, output) for output in outputs]
        features, *states = (x.transpose(0, 1) for x in (run.features, *states))
        return CtcHead(features, run.weight, run.bias, lengths, states, run.output, run.reading)


def _is_plain_linear(module: Any) -> bool:
    hooked = any(value for name, value in vars(module).items() if name.endswith("_hooks"))
    return type(module) is nn.Linear and not hooked and "forward" not in vars(module)


def encoder_ctc_head(model: Any, output: Any, sample: Mapping[str, Any]) -> CtcHead:
    """Of an encoder-decoder. Only stock's own `get_ctc_output` is known well enough to fuse."""
    if not hasattr(model, "get_ctc_output"):
        raise ValueError(
            f"this criterion needs a model with a CTC output, such as s2t_transformer, which "
            f"{type(model).__name__} lacks; use --criterion fused_label_smoothed_cross_entropy"
        )
    named: Any = output[1] if isinstance(output, tuple | list) and len(output) > 1 else None
    encoded: Any = named.get("encoder_out") if isinstance(named, Mapping) else None
    lower = encoded.get(KEPT_LAYERS, ()) if isinstance(encoded, Mapping) else ()
    stock = _inherits(model, S2TTransformerModel, "get_ctc_output")
    linear = model.encoder.ctc_proj if stock else None
    if linear is None or not _is_plain_linear(linear) or linear.out_features < FEWEST_FUSED_CLASSES:
        log_probs, lengths = model.get_ctc_output(output, sample)
        extras = ({**named, "encoder_out": {**encoded, "encoder_out": [x]}} for x in lower)
        layers = [model.get_ctc_output((output[0], x), sample)[0].transpose(0, 1) for x in extras]
        return CtcHead(log_probs.transpose(0, 1), LOG_PROBS, None, lengths.cpu(), layers, output)
    (states, *_), padding = encoded["encoder_out"], encoded["encoder_padding_mask"]
    lengths = _lengths(model, {}, {"padding_mask": padding[0] if padding else None}, states)
    features, *layers = (x.transpose(0, 1) for x in (states, *lower))
    return CtcHead(features, linear.weight, linear.bias, lengths, layers, output)

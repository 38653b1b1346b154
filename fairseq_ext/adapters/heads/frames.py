"""A model's scores for each frame, as a CTC loss needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from fairseq.models.wav2vec import Wav2VecCtc
from torch import Tensor, nn

from ...functional import deferring
from ..batches import split_views
from ..model import framing
from .head import CtcHead, Views
from .runner import Plan, Runner
from .softmax_watch import scores_of

# With fewer, as with letters, the logits are no larger than the features and tiles save nothing.
FEWEST_FUSED_CLASSES = 1000


def _log_probs(model: Any, output: Any) -> Tensor:
    names = ("get_normalized_probs", "get_logits")
    methods = [getattr(getattr(model, name, None), "__func__", None) for name in names]
    if methods == [getattr(Wav2VecCtc, name) for name in names]:
        # It would wait for the device to overwrite padded frames, which nothing here reads.
        output = {**output, "padding_mask": None}
    return model.get_normalized_probs(output, log_probs=True)


def _is_wide(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] >= FEWEST_FUSED_CLASSES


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


def _as_last_layer(model: Any, classes: int, output: Any, state: Tensor) -> Any:
    """What the model would have returned, had the layer that gave `state` been its last."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    projection = next((x for x in reversed(linear) if x.out_features == classes), None)
    if projection is None or projection.in_features != state.shape[-1]:
        raise ValueError(
            f"inter_ctc needs one nn.Linear from the encoder to the {classes} classes, "
            f"which {type(model).__name__} lacks"
        )
    return {**output, "encoder_out": projection(state)}


def ctc_heads(runner: Runner, plan: Plan) -> list[CtcHead]:
    """A head for each view."""
    model, net_input = plan.model, plan.sample["net_input"]
    if "prev_output_tokens" in net_input:
        raise ValueError(
            "CTC scores an encoder's frames, but this batch is for a decoder; use --criterion "
            "fused_label_smoothed_cross_entropy, or that with _with_ctc"
        )
    classes, normalize = len(runner.task.target_dictionary), partial(_log_probs, model)
    passes = runner.run(plan, net_input, normalize, fuse=classes >= FEWEST_FUSED_CLASSES)
    parts = []
    for made in passes:
        lengths = _lengths(model, made.net_input, made.output, made.scores)
        if made.scores.dim() != 3 or made.scores.shape[1] != len(lengths):
            raise ValueError(
                f"CTC needs [frames, {len(lengths)}, classes] scores, but {type(model).__name__} "
                f"gives {tuple(made.scores.shape)}"
            )
        scores = [made.scores]
        for state in made.layer_states:
            with deferring(_is_wide):
                output = _as_last_layer(model, classes, made.output, state)
                scores.append(scores_of(output, normalize, not made.normalized)[0])
        parts.append([lengths, *(x.transpose(0, 1) for x in scores)])
    if len(parts) < plan.views:
        parts = [list(view) for view in zip(*(split_views([x]) for x in parts[0]), strict=True)]
    views = Views([x for _, *scores in parts for x in scores], passes[0].normalized)
    count, reading = len(parts[0]) - 1, passes[0].reading
    return [
        CtcHead(
            views,
            view * count,
            output=made.output,
            reading=reading,
            lengths=parts[view][0],
            _layers=range(view * count + 1, (view + 1) * count),
        )
        for view, made in zip(range(len(parts)), (passes[0], passes[-1]), strict=False)
    ]


def encoder_ctc_head(
    model: Any, output: Any, sample: Mapping[str, Any], layer_states: Sequence[Tensor] = ()
) -> CtcHead:
    """What `model.get_ctc_output` scores, from the `output` of an encoder-decoder."""
    if not hasattr(model, "get_ctc_output"):
        raise ValueError(
            f"this criterion needs a model with a CTC output, such as s2t_transformer, which "
            f"{type(model).__name__} lacks; use --criterion fused_label_smoothed_cross_entropy"
        )
    with deferring(_is_wide):
        log_probs, lengths = model.get_ctc_output(output, sample)
        scores = [log_probs]
        for state in layer_states:
            encoded = {**output[1]["encoder_out"], "encoder_out": [state]}
            lower = (output[0], {**output[1], "encoder_out": encoded})
            scores.append(model.get_ctc_output(lower, sample)[0])
    views = Views([x.transpose(0, 1) for x in scores], normalized=True)
    return CtcHead(views, output=output, lengths=lengths.cpu(), _layers=range(1, len(scores)))

"""Ancestral sampling. fairseq's own takes no generator, and runs finished samples to the end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from fairseq.sequence_generator import EnsembleModel
from torch import Tensor

from ...functional import to_device
from .suitability import generating
from .targets import references_of


def _draw(log_probs: Tensor, uniform: Tensor, pad: int) -> Tensor:
    """One random number per row, where `multinomial` takes one per class."""
    probs = log_probs.float().exp()
    probs[:, pad] = 0
    below = probs.cumsum_(1)
    chosen = torch.searchsorted(below, uniform[:, None] * below[:, -1:], right=True)
    return chosen.squeeze(1).clamp_(max=probs.shape[1] - 1)


def _drop_repeats(targets: Tensor, pad: int) -> Tensor:
    same = (targets[:, :, None] == targets[:, None]).all(-1)
    return targets.masked_fill(same.tril(-1).any(-1, keepdim=True), pad)


def sample_targets(
    model: Any,
    sample: Mapping[str, Any],
    count: int,
    pad: int,
    prefix: int,
    random: torch.Generator,
) -> Tensor:
    """`[B, count, T]`. Each has its reference's first `prefix` tokens, and ends with its last."""
    ensemble, device = EnsembleModel([model]), sample["target"].device
    references = references_of(sample, pad)
    longest = ensemble.max_decoder_positions()
    # A model that has not learned to stop would otherwise run to its last position.
    limits = [min(2 * len(reference.tokens) + 10, longest) for reference in references]
    starts = [[x.start, *x.tokens[:-1], *[pad] * prefix][: 1 + prefix] for x in references]
    given, ends, limit = (
        to_device(torch.tensor(x, device="cpu").repeat_interleave(count, 0), device)
        for x in (starts, [reference.tokens[-1] for reference in references], limits)
    )
    uniform = to_device(torch.rand(max(limits), len(ends), generator=random, device="cpu"), device)
    tokens = given.new_full((len(ends), 1 + len(uniform)), pad)
    tokens[:, 0], live = given[:, 0], torch.arange(len(ends), device=device)
    with generating(model):
        encoded = ensemble.forward_encoder(sample["net_input"])
        encoded, states = ensemble.reorder_encoder_out(encoded, live // count), [dict[str, Any]()]
        for step in range(1, 1 + len(uniform)):
            log_probs, _ = ensemble.forward_decoder(tokens[live, :step], encoded, states)
            chosen = _draw(log_probs, uniform[step - 1, live], pad)
            if step <= prefix:
                chosen = given[live, step].where(given[live, step] != pad, ends[live])
            tokens[live, step] = chosen = chosen.where(step < limit[live], ends[live])
            unfinished = (chosen != ends[live]).nonzero().squeeze(1)
            if not len(unfinished):
                break
            if len(unfinished) < len(live):
                live, encoded = live[unfinished], ensemble.reorder_encoder_out(encoded, unfinished)
                ensemble.reorder_incremental_state(states, unfinished)
    return _drop_repeats(tokens[:, 1 : 1 + step].unflatten(0, (-1, count)), pad)

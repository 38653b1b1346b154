"""The optimiser's state as `adam` stores it, so that a job can switch either way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")


def write_state(
    groups: Sequence[Mapping[str, Any]], state: Mapping[Tensor, Mapping[str, Any]], is_flat: bool
) -> dict[str, Any]:
    parameters = [x for group in groups for x in group["params"]]
    stored = {place: dict(state[x]) for place, x in enumerate(parameters) if state.get(x)}
    if is_flat and stored:
        # Joined on the host, where a checkpoint goes anyway.
        sizes = [parameter.numel() for parameter in parameters]
        flat = {x: torch.zeros(sum(sizes), dtype=torch.float32, device="cpu") for x in MOMENTS}
        for name, whole in flat.items():
            parts = whole.split(sizes)
            for place, own in stored.items():
                parts[place].copy_(own[name].view(-1))
        stored = {0: {"step": max(own["step"] for own in stored.values()), **flat}}
    places = count()
    numbered = [{**group, "params": [next(places) for _ in group["params"]]} for group in groups]
    return {
        "state": stored,
        "param_groups": [{**groups[0], "params": [0]}] if is_flat else numbered,
    }


def _moments(own: Mapping[str, Any]) -> list[Tensor]:
    """Under --fp16-adam-stats, apex keeps them in fp16 with a scale."""
    return [own[x].float() * own[f"{x}_scale"] if f"{x}_scale" in own else own[x] for x in MOMENTS]


def read_state(
    stored: Mapping[str, Any], parameters: Sequence[Tensor], used: Sequence[Tensor]
) -> tuple[list[dict[str, Any]], dict[Tensor, tuple[int, Tensor, Tensor]]]:
    """Each group's settings, and the step and the two moments of each parameter that has them."""
    groups, wanted, states = stored["param_groups"], set(used), {}
    places = [(place, group) for group in groups for place in group["params"]]
    for number, (place, group) in enumerate(places):
        if own := stored["state"].get(place):
            step, moments = int({**group, **own}["step"]), _moments(own)  # apex's is the group's
            owners = _owners(number, len(places), moments[0].numel(), parameters, used)
            sizes = [owner.numel() for owner in owners]
            parts = (moment.reshape(-1).split(sizes) for moment in moments)
            for owner, mean, square in zip(owners, *parts, strict=True):
                if owner in wanted:
                    states[owner] = step, mean.view(owner.shape), square.view(owner.shape)
    return [{k: x for k, x in own.items() if k not in ("params", "step")} for own in groups], states


def _owners(
    number: int, total: int, size: int, parameters: Sequence[Tensor], used: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Of one of `total` stored tensors. Another copy of fairseq may lack the unused weights."""
    for known in (parameters, used):
        owners = known if total == 1 else known[number : number + 1] if total == len(known) else ()
        if sum(owner.numel() for owner in owners) == size:
            return owners
    raise ValueError(
        f"the checkpoint's optimiser state, in {total} tensors, does not fit this model's "
        f"{len(parameters)} trained parameters; give --reset-optimizer"
    )

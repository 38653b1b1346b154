"""The masks that a speech model draws over its frames."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from .wrappers import replaced

_DRAW = "compute_mask_indices"


@contextmanager
def masking_times(model: Any, factor: float) -> Iterator[None]:
    """Multiply the model's `mask_prob` by `factor`."""
    modules = list(model.modules())
    owner = next((module for module in modules if "mask_prob" in vars(module)), None)
    if owner is None:
        raise ValueError(
            f"{type(model).__name__} has no mask_prob to multiply; set --cr-ctc-mask-factor 1"
        )
    if not owner.mask_prob or any(vars(module).get("apply_mask") is False for module in modules):
        raise ValueError(
            "--cr-ctc-mask-factor would do nothing, since the model masks no frames; give "
            "--apply-mask and a --mask-prob above 0"
        )
    # Spans overlap, so a product of 1 still leaves a third of the frames as they are.
    if owner.mask_prob * factor >= getattr(owner, "mask_length", 1):
        raise ValueError(
            f"--cr-ctc-mask-factor {factor:g} times the model's mask_prob {owner.mask_prob:g} "
            "starts a masked span at every frame; lower either"
        )
    with replaced(owner, mask_prob=owner.mask_prob * factor):
        yield


class SharedMasks:
    """Gives both views of one batch the masks that the batch alone would get.

    fairseq's speech models all draw them with one function, which their modules import by name.
    """

    def __init__(self, model: Any) -> None:
        owners = {type(module) for module in model.modules() if "mask_prob" in vars(module)}
        homes = {sys.modules.get(base.__module__) for owner in owners for base in owner.__mro__}
        self._homes = [home for home in homes if hasattr(home, _DRAW)]
        self._drawn: list[np.ndarray] = []

    @contextmanager
    def for_views(self, views: tuple[int, ...]) -> Iterator[None]:
        """Around a pass that has these views of each sentence, side by side."""
        again = list(self._drawn) if views == (1,) else []
        if 0 in views:
            self._drawn.clear()

        def draw(
            original: Callable[..., Any], shape: Any, padding_mask: Any, *args: Any, **options: Any
        ) -> Any:
            if again:
                return again.pop(0)
            step = len(views)
            padding = None if padding_mask is None else padding_mask[::step]
            self._drawn.append(original((shape[0] // step, shape[1]), padding, *args, **options))
            return self._drawn[-1].repeat(step, axis=0)

        with ExitStack() as undo:
            for home in self._homes:
                undo.callback(setattr, home, _DRAW, original := getattr(home, _DRAW))
                setattr(home, _DRAW, partial(draw, original))
            yield

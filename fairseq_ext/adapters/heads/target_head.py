"""Finding the target's head among what a model hands to someone else's criterion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...functional import shared_grids
from ..model import replaced, uncompiled
from .runner import Pass, declared_pass
from .softmax_watch import scores_of
from .tokens import log_probs_of

# The names of two kinds of candidate. Any other has that of its place in the model's output.
_DECLARED, _NORMALIZED = "fused_head", "get_normalized_probs"
# A module's hooks may change its output, and they run between the first two.
_WATCHED = ("_call_impl", "forward", "output_layer")
_HOW_TO_DECLARE = (
    "Declare it: give the model a method fused_head, which takes the arguments of forward and "
    "returns (features, weight, bias), as docs/heads.md shows"
)


class Candidate(NamedTuple):
    """Scores with the target's positions, and the call of the model that they came from."""

    name: str
    made: Pass
    arguments: list[Tensor]
    own_arguments: int
    """How many of those are the batch's own tensors."""
    mask: Tensor | None = None
    """The positions that a non-autoregressive model wants scored."""

    @property
    def key(self) -> tuple[str, int]:
        """What the same head has in another view, or in a teacher."""
        return self.name, self.own_arguments


class _Found(BaseException):
    """Ends a pass that is not scored. It is no `Exception`, which the criterion might catch."""


def _places(value: Any, name: str, parent: Any = None) -> Iterator[tuple[str, Tensor, Any]]:
    if isinstance(value, Tensor):
        yield name, value, parent
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            # Either may have the vocabulary's width by chance.
            if key not in ("attn", "inner_states"):
                yield from _places(part, f"{name}[{key!r}]", value)


class HeadSearch:
    """Watches one run of a criterion.

    Args:
        shapes: those that the positions of the target's scores may have.
        widths: those that they are known to have had. More are added.
        wanted: the `key` at which to stop the criterion, if its loss is of no use.
    """

    def __init__(
        self,
        model: Any,
        sample: Mapping[str, Any],
        shapes: set[tuple[int, ...]],
        widths: set[int],
        wanted: tuple[str, int] | None = None,
    ) -> None:
        self._model, self._sample, self._shapes, self._widths = model, sample, shapes, widths
        self._wanted, self._found = wanted, list[Candidate]()
        self._own = {id(x): x for x in tree_leaves(sample) if isinstance(x, Tensor)}
        self._calls: list[tuple[Any, list[Tensor]]] = []
        self._is_learning, self._is_inside = torch.is_grad_enabled(), False
        self._may_declare = hasattr(model, _DECLARED)

    def run(self, forward: Callable[[], Any]) -> Any:
        """What `forward` returns, or None if it was stopped."""
        model, net_input = self._model, dict(self._sample["net_input"])
        owners = [model]
        # A compiled model would be compiled anew for each stand-in inside it.
        if model is uncompiled(model) and hasattr(model, "decoder"):
            owners.append(model.decoder)
        with ExitStack() as undo, suppress(_Found):
            for owner in owners:
                names = [name for name in _WATCHED if hasattr(owner, name)]
                own = {
                    name: partial(self._call, owner, name, getattr(owner, name)) for name in names
                }
                undo.enter_context(replaced(owner, **own))
            if normalize := getattr(model, _NORMALIZED, None):
                stand_in = partial(self._normalize, normalize)
                undo.enter_context(replaced(model, get_normalized_probs=stand_in))
            result = forward()
            self._declare((), net_input)
            return result
        return None

    def _inside(self, call: Callable[[], Any]) -> Any:
        """What the model asks of its own parts is not watched."""
        self._is_inside = True
        try:
            return call()
        finally:
            self._is_inside = False

    def _call(self, owner: Any, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, *args, **kwargs)
        if self._is_inside:
            return call()
        # A pass with no gradient, as for scheduled sampling, only prepares the one that counts.
        if self._is_learning and not torch.is_grad_enabled():
            return self._inside(call)
        if owner is self._model and name != "output_layer":
            self._declare(args, kwargs)
        output = self._inside(call)
        arguments = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self._calls.append((output, arguments))
        seen = set()
        for place, x, parent in _places(output, "output"):
            if id(x) not in seen and tuple(x.shape[:-1]) in self._shapes and self._is_scores(x):
                seen.add(id(x))
                mask = parent.get("mask") if place.endswith("['out']") else None
                self._add(place, Pass(x, False, output), arguments, mask)
        return output

    def _is_scores(self, x: Tensor) -> bool:
        if x.shape[-1] > min(self._widths) and shared_grids([x], normalized=False):
            self._widths.add(x.shape[-1])  # a padded vocabulary
        return x.is_floating_point() and x.shape[-1] in self._widths

    def _normalize(self, method: Any, net_output: Any, /, *args: Any, **kwargs: Any) -> Any:
        for place, (output, arguments) in enumerate(() if self._is_inside else self._calls):
            is_pair = isinstance(output, tuple | list) and isinstance(net_output, tuple | list)
            if net_output is output or (is_pair and net_output[0] is output[0]):
                normalize = partial(log_probs_of, self._model)
                with torch.set_grad_enabled(self._is_learning):
                    scores, kind = self._inside(partial(scores_of, net_output, normalize, True))
                    del self._calls[place]
                    if tuple(scores.shape[:-1]) in self._shapes:
                        self._found = [x for x in self._found if x.arguments is not arguments]
                        self._add(_NORMALIZED, Pass(scores, kind, output), arguments)
                break
        return method(net_output, *args, **kwargs)

    def _declare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if self._may_declare:
            self._may_declare = False
            declare = partial(declared_pass, self._model, lambda: nullcontext(kwargs), *args)
            if made := self._inside(declare):
                self._add(_DECLARED, made, [])

    def _add(self, name: str, made: Pass, arguments: list[Tensor], mask: Any = None) -> None:
        own = sum(id(x) in self._own for x in arguments)
        # A copy, since the criterion may write to its own. That of deferred logits takes no room.
        made = made._replace(scores=made.scores.clone())
        self._found.append(candidate := Candidate(name, made, arguments, own, mask))
        if candidate.key == self._wanted:
            raise _Found

    def head(self, key: tuple[str, int] | None = None) -> Candidate:
        """The one that has `key`, if that is given."""
        found = [x for x in self._found if key in (None, x.key)]
        if declared := [x for x in found if x.name == _DECLARED]:
            return declared[0]
        whose = type(uncompiled(self._model)).__name__
        if not found:
            raise ValueError(
                f"--loss-terms cannot tell which head is the target's: {whose} gives the criterion "
                f"no {'such scores again' if key else 'scores'} over the dictionary for a target "
                f"of shape {tuple(self._sample['target'].shape)}. {_HOW_TO_DECLARE}. For CTC, use "
                "--criterion fused_ctc, and for a classifier sentence_prediction_r3f"
            )
        # Of several passes, that on the batch as it is counts, and not one on other input.
        first = max(found, key=lambda x: x.own_arguments)
        for other in (x for x in found if x.own_arguments == first.own_arguments and not key):
            is_repeat = [*map(id, other.arguments)] == [*map(id, first.arguments)]
            if other.name != first.name and other.arguments is first.arguments:
                cause = f"both {first.name} and {other.name} of {whose} have its positions"
            elif not is_repeat:
                cause = f"{whose} scores its positions in several passes, on different input"
            else:
                continue
            raise ValueError(
                f"--loss-terms cannot tell which head is the target's: {cause}. {_HOW_TO_DECLARE}"
            )
        return first

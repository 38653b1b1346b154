"""Finding the target's head among what a model hands to someone else's criterion."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...functional import shared_grids, version_of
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

Key = tuple[str, int]
"""What the same head has in another view, or in a teacher."""


class _Inputs(NamedTuple):
    """Of one call of the model, or of a part of it."""

    tensors: list[Tensor]
    rank: int
    """How many are those of `net_input`; or -1 if the criterion has changed or made one."""


class Candidate(NamedTuple):
    """Scores with the target's positions."""

    name: str
    made: Pass
    inputs: _Inputs
    mask: Tensor | None = None
    """The positions that a non-autoregressive model wants scored."""

    @property
    def key(self) -> Key:
        return self.name, self.inputs.rank


class _Found(BaseException):
    """Ends a pass that is not scored. It is no `Exception`, which the criterion might catch."""


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def _places(value: Any, name: str, parent: Any = None) -> Iterator[tuple[str, Tensor, Any]]:
    if isinstance(value, Tensor):
        yield name, value, parent
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            # Either may have the vocabulary's width by chance.
            if key not in ("attn", "inner_states"):
                yield from _places(part, f"{name}[{key!r}]", value)


class HeadSearch:
    """Watches one run of a criterion. Only scores of the batch as it was given can be its head.

    Args:
        count: the target's positions without padding, to which a masked model may keep.
        widths: those that the target's scores are known to have had. More are added.
        wanted: the head at which to stop the criterion, if its loss is of no use.
    """

    def __init__(
        self,
        model: Any,
        sample: Mapping[str, Any],
        count: int,
        widths: set[int],
        wanted: Key | None = None,
    ) -> None:
        self._model, self._shape, self._count = model, sample["target"].shape, count
        self._widths, self._wanted, self._found = widths, wanted, list[Candidate]()
        self._given = {id(x) for x in _tensors(sample["net_input"])}
        self._intact = {id(x): (x, version_of(x)) for x in _tensors(sample)}
        """The batch's tensors, and what the model has made of those alone."""
        self._calls: list[tuple[Any, _Inputs]] = []
        self._is_learning, self._is_inside = torch.is_grad_enabled(), False
        self._may_declare = hasattr(model, _DECLARED)

    def run(self, forward: Callable[[], Any]) -> Any:
        """What `forward` returns, or None if it was stopped."""
        model = self._model
        # A compiled model would be compiled anew for each stand-in inside it.
        parts = ("encoder", "decoder") if model is uncompiled(model) else ()
        with ExitStack() as undo, suppress(_Found):
            for owner in (model, *filter(None, (model._modules.get(part) for part in parts))):
                names = [name for name in _WATCHED if hasattr(owner, name)]
                own = {x: partial(self._call, owner, x, getattr(owner, x)) for x in names}
                undo.enter_context(replaced(owner, **own))
            if normalize := getattr(model, _NORMALIZED, None):
                stand_in = partial(self._normalize, normalize)
                undo.enter_context(replaced(model, get_normalized_probs=stand_in))
            return forward()
        return None

    def _inside(self, call: Callable[[], Any]) -> Any:
        """What the model asks of its own parts is not watched."""
        self._is_inside = True
        try:
            return call()
        finally:
            self._is_inside = False

    def _is_intact(self, x: Tensor) -> bool:
        """Lengths and masks follow from the rest, and a copy of tokens is as good as they are."""
        if x.dim() < 2 or x.dtype == torch.bool:
            return True
        if id(x) in self._intact or x.is_floating_point():
            return self._intact.get(id(x), (None, None))[1] == version_of(x)
        alike = (y for y, at in self._intact.values() if y.dtype == x.dtype and version_of(y) == at)
        return any(x.device == y.device and x.equal(y) for y in alike)

    def _call(self, owner: Any, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, *args, **kwargs)
        if self._is_inside:
            return call()
        # A pass with no gradient, as for scheduled sampling, only prepares the one that counts.
        if self._is_learning and not torch.is_grad_enabled():
            return self._inside(call)
        tensors = _tensors((args, kwargs))
        is_intact = all(map(self._is_intact, tensors))
        inputs = _Inputs(tensors, sum(id(x) in self._given for x in tensors) if is_intact else -1)
        if self._may_declare and is_intact and owner is self._model and name != "output_layer":
            self._may_declare = False
            declare = partial(declared_pass, owner, lambda: nullcontext(kwargs), *args)
            if made := self._inside(declare):
                self._add(_DECLARED, made, inputs)
        output = self._inside(call)
        self._calls.append((output, inputs))
        if is_intact:
            self._intact.update({id(x): (x, version_of(x)) for x in _tensors(output)})
        places = {id(x): (at, x, parent) for at, x, parent in _places(output, "output")}
        for place, x, parent in places.values():
            if self._has_positions(x, inputs) and self._is_scores(x):
                mask = parent.get("mask") if place.endswith("['out']") else None
                self._add(place, Pass(x, False, output), inputs, mask)
        return output

    def _has_positions(self, x: Tensor, inputs: _Inputs) -> bool:
        """Flat scores may be in any order, unless a mask has chosen them."""
        is_masked = any(y.dtype == torch.bool and y.shape == self._shape for y in inputs.tensors)
        return x.shape[:-1] == self._shape or (is_masked and x.shape[:-1] == (self._count,))

    def _is_scores(self, x: Tensor) -> bool:
        if x.shape[-1] > min(self._widths) and shared_grids([x], normalized=False):
            self._widths.add(x.shape[-1])  # a padded vocabulary
        return x.is_floating_point() and x.shape[-1] in self._widths

    def _normalize(self, method: Any, net_output: Any, /, *args: Any, **kwargs: Any) -> Any:
        for place, (output, inputs) in enumerate(() if self._is_inside else self._calls):
            is_pair = isinstance(output, tuple | list) and isinstance(net_output, tuple | list)
            if net_output is output or (is_pair and net_output[0] is output[0]):
                normalize = partial(log_probs_of, self._model)
                with torch.set_grad_enabled(self._is_learning):
                    scores, kind = self._inside(partial(scores_of, net_output, normalize, True))
                    del self._calls[place]
                    if self._has_positions(scores, inputs):
                        others = (
                            x for x in self._found if x.name == _DECLARED or x.inputs is not inputs
                        )
                        self._found = list(others)
                        self._add(_NORMALIZED, Pass(scores, kind, output), inputs)
                break
        return method(net_output, *args, **kwargs)

    def _add(self, name: str, made: Pass, inputs: _Inputs, mask: Any = None) -> None:
        # A copy, since the criterion may write to its own. That of deferred logits takes no room.
        made = made._replace(scores=made.scores.clone()) if inputs.rank >= 0 else made
        self._found.append(candidate := Candidate(name, made, inputs, mask))
        if candidate.key == self._wanted:
            raise _Found

    def again(self, key: Key) -> Candidate | None:
        return next((x for x in self._found if x.key == key), None)

    def head(self) -> Candidate | None:
        """None if the model must be run on the batch itself, which the criterion has not done."""
        found, whose = self._found, type(uncompiled(self._model)).__name__
        if declared := [x for x in found if x.name == _DECLARED]:
            return declared[0]
        if self._may_declare:
            return None
        if not found:
            raise ValueError(
                f"--loss-terms cannot tell which head is the target's: {whose} gives the criterion "
                f"no scores of shape {(*self._shape, min(self._widths))}. {_HOW_TO_DECLARE}. For "
                "CTC, use --criterion fused_ctc, and for a classifier sentence_prediction_r3f"
            )
        first = max(found, key=lambda x: x.inputs.rank)
        if twin := next((x for x in found if x.inputs is first.inputs and x is not first), None):
            raise ValueError(
                f"--loss-terms cannot tell which head is the target's: both {first.name} and "
                f"{twin.name} of {whose} have its positions. {_HOW_TO_DECLARE}"
            )
        rivals = {
            (*map(id, x.inputs.tensors),) for x in found if x.inputs.rank == first.inputs.rank
        }
        return first if first.inputs.rank >= 0 and len(rivals) == 1 else None

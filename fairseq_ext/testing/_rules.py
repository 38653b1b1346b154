"""What must hold of a criterion. Each rule gives the first difference that it finds, if any."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..adapters.model import replaced
from ..criterions import Criterion
from ..criterions._fused_names import unfuse
from ._job import Job, Outcome

Reference = Callable[[Any, Any], Tensor]

_MORE_PADDING = 3
# They depend on the clock.
_TIMED = ("wall", "wps", "ups", "gb_free", "update_time", "data_wait", "eta", "peak_mem_gb")


def _close(one: Any, two: Any, rounding: float) -> bool:
    if one is None or two is None:
        return one is two
    return math.isclose(float(one), float(two), rel_tol=1e-4, abs_tol=rounding)


def differences(found: Outcome, expected: Outcome, tolerance: float) -> Iterator[str]:
    for name, value in expected.numbers.items():
        if not _close(found.numbers[name], value, 1e-5):
            yield f"{name} is {float(found.numbers[name] or 0):.6g}, not {float(value or 0):.6g}"
    scale = max((float(x.abs().max()) for x in expected.changes.values() if x.numel()), default=0)
    for name in {**expected.changes, **found.changes}:
        gap = torch.as_tensor(found.changes.get(name, 0) - expected.changes.get(name, 0)).abs()
        if gap.numel() and not float(gap.max()) <= tolerance * scale + 1e-7:
            yield f"{found.kind} of {name} is off by {gap.max():.3g} (the largest is {scale:.3g})"
    for key in {**expected.log, **found.log}:
        one, two = found.log.get(key), expected.log.get(key)
        # Both are rounded for display. A perplexity has two decimals.
        same = key.endswith(_TIMED) or _close(one, two, 0.011 if "ppl" in key else 0.0011)
        if not same and not (one != one and two != two):
            yield f"the logged {key} is {one}, not {two}"


class Rules:
    def __init__(self, job: Job, reference: Reference | None, tolerance: float) -> None:
        self._job, self._reference, self._tolerance = job, reference, tolerance

    def _in_both_modes(self, changed: Callable[[bool], Outcome]) -> Iterator[str]:
        for training in (True, False):
            expected = self._job.run([self._job.batch()], training)
            for text in differences(changed(training), expected, self._tolerance):
                yield text if training else f"in validation, {text}"

    def sample(self) -> Iterator[str]:
        for training in (True, False):
            for call in self._job.calls(training):
                yield from _changes(call.before, call.sample, "sample")

    def learns(self) -> Iterator[str]:
        for training, where in ((True, ""), (False, "in validation, ")):
            found = self._job.run([self._job.batch()], training)
            loss, size = map(float, found.numbers.values())
            if not math.isfinite(loss):
                yield f"{where}the loss is {loss}"
            if not 0 < size < math.inf:
                yield f"{where}sample_size is {size:g}"
            for name, gradient in found.changes.items():
                if not gradient.isfinite().all():
                    yield f"the gradient of {name} is NaN or infinite"
            if training and not any(gradient.any() for gradient in found.changes.values()):
                yield "no weight has a gradient: the loss is detached"

    def fused(self) -> Iterator[str]:
        def unfused(training: bool) -> Outcome:
            with replaced(self._job.model, fused_head=lambda **_: None):
                return self._job.run([self._job.batch()], training, unfuse)

        return self._in_both_modes(unfused)

    def reference(self) -> Iterator[str]:
        if self._reference is None:
            return
        job = self._job
        found = job.run([job.batch()], training=True)
        call = job.calls(training=True)[0]
        torch.set_rng_state(call.random_state)
        loss = self._reference(job.model, call.before)
        own = {k: x for k, x in found.changes.items() if not k.startswith("criterion.")}
        expected = Outcome({"the loss": loss.detach()}, job.gradients(loss), {})
        yield from differences(found._replace(changes=own, log={}), expected, self._tolerance)

    def padding(self) -> Iterator[str]:
        if self._padded() is not None and not self._job.adds_noise():
            yield from self._in_both_modes(lambda mode: self._job.run([self._padded()], mode))

    def split(self) -> Iterator[str]:
        parts = [slice(1), slice(1, 3), slice(3, None)][: len(self._job.items) // 2 + 1]
        if not self._job.adds_noise():
            yield from self._in_both_modes(
                lambda mode: self._job.run([*map(self._job.batch, parts)], mode)
            )

    def dummy(self) -> Iterator[str]:
        job = self._job
        # For any other criterion, it is fairseq's trainer that miscounts a dummy batch.
        if isinstance(job.criterion(), Criterion):
            found, expected = job.update([job.batch(), {}]), job.update([job.batch()])
            yield from differences(found, expected, self._tolerance)

    def _padded(self) -> Any:
        """With more padding after the targets. None if they are not sequences of tokens."""
        job, batch = self._job, self._job.batch()
        target, inputs = batch.get("target"), batch.get("net_input", {})
        if (
            not isinstance(target, Tensor)
            or target.dim() != 2
            or hasattr(job.task, "label_dictionary")
        ):
            return None
        if "pad_to_length" in inspect.signature(type(job.dataset).collater).parameters and (
            "prev_output_tokens" in inputs
        ):
            return job.batch(
                pad_to_length={"source": None, "target": target.shape[1] + _MORE_PADDING}
            )
        # A language model's input is as long as its target.
        key = "prev_output_tokens" if "prev_output_tokens" in inputs else "src_tokens"
        for owner, name in ((batch, "target"), (inputs, key)):
            if name in owner and owner[name].shape == target.shape:
                pad = job.task.target_dictionary.pad()
                owner[name] = F.pad(owner[name], (0, _MORE_PADDING), value=pad)
        return batch


def _changes(before: Any, after: Any, path: str) -> Iterator[str]:
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**before, **after}:
            yield from _changes(before.get(key), after.get(key), f"{path}[{key!r}]")
        return
    (one, shape), (two, other_shape) = tree_flatten(before), tree_flatten(after)
    if shape != other_shape or not all(map(_equal, one, two)):
        yield f"{path} has changed"


def _equal(one: Any, two: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(two, Tensor):
        return one.dtype == two.dtype and one.equal(two)
    return type(one) is type(two) and bool(torch.as_tensor(one == two).all())

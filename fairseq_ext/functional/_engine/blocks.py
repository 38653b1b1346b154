"""The one evaluator of a function of a few rows: a user's term, or a recorded expression.

On a GPU each of its operations would pass over the memory, so there it is compiled.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .row_probe import differ

logger = logging.getLogger(__name__)

_COMPILED_DEVICE = "cuda"
_MOST_COMPILED, _CHECKED_ROWS = 64, 4
_compiled: dict[Hashable, Any] = {}
_failed: set[Hashable] = set()
# Working a value out again costs less than a matrix of it in fp32.
_OPTIONS: Any = {"realize_reads_threshold": 32, "realize_opcount_threshold": 128}


class Block(NamedTuple):
    """A call of `function`, whose inputs have a row each, or one row that all share.

    `logits` and `wanted` are places among the inputs, and the latter get a gradient. `upstream`
    is that of the first outputs.
    """

    function: Callable[[list[Tensor]], list[Tensor]]
    inputs: list[Tensor]
    logits: tuple[int, ...]
    wanted: tuple[int, ...] = ()
    upstream: Sequence[Tensor] = ()


def is_compiled(kind: Hashable | None, device: torch.device) -> bool:
    return kind is not None and device.type == _COMPILED_DEVICE and kind not in _failed


def run_block(block: Block, kind: Hashable | None) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs that have no `upstream`, and the gradients.

    Blocks of one `kind` share a compiled function. With None, it is not compiled.
    """
    like = block.inputs[block.logits[0]]
    # The compiler would treat a single row as a case of its own.
    if not is_compiled(kind, like.device) or len(like) < 2:
        return _eager(block)
    key = kind, block.wanted, like.device, like.dtype
    try:
        if key not in _compiled:
            _compiled[key] = _compile(block)
        return _call(_compiled[key], block)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler raises many kinds
        result = _eager(block)  # first, since the fault may be the function's own
        if not _failed:
            problem = f"{type(error).__name__}: {error}".splitlines()[0]
            warnings.warn(
                f"fairseq-ext could not compile a loss's function of the logits ({problem}). "
                "It runs eagerly, with the same results and less speed.",
                RuntimeWarning,
                stacklevel=2,
            )
        _failed.add(kind)
        return result


def _eager(block: Block) -> tuple[list[Tensor], list[Tensor]]:
    if not block.wanted:
        with torch.no_grad():
            return block.function(block.inputs), []
    inputs = [x.detach().requires_grad_(n in block.wanted) for n, x in enumerate(block.inputs)]
    # An enclosing checkpoint must not take this short-lived graph for part of its own.
    keep_as_is = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), keep_as_is:
        outputs = block.function(inputs)
    leaves = [inputs[n] for n in block.wanted]
    others = [x.detach() for x in outputs[len(block.upstream) :]]
    if not (live := [n for n in range(len(block.upstream)) if outputs[n].requires_grad]):
        return others, [torch.zeros_like(x) for x in leaves]
    roots, upstream = [outputs[n] for n in live], [block.upstream[n] for n in live]
    return others, list(torch.autograd.grad(roots, leaves, upstream, materialize_grads=True))


def _traced(function: Any, inputs: Any, wanted: Any, upstream: Any) -> Any:
    """`_eager`, in a form that the compiler takes as one graph."""
    if not wanted:
        return function(inputs), []

    def of_wanted(*leaves: Tensor) -> Any:
        given = [leaves[wanted.index(n)] if n in wanted else x for n, x in enumerate(inputs)]
        outputs = function(given)
        return outputs[: len(upstream)], outputs[len(upstream) :]

    found = torch.func.vjp(of_wanted, *[inputs[n] for n in wanted], has_aux=True)
    return found[-1], list(found[1](upstream))


def _call(compiled: Any, block: Block) -> Any:
    with torch.no_grad(), torch._C.DisableTorchFunction():
        inputs = [
            x.detach() if n in block.logits else x.detach().contiguous()
            for n, x in enumerate(block.inputs)
        ]
        upstream = [x.clone(memory_format=torch.contiguous_format) for x in block.upstream]
        for x in (*inputs, *upstream):
            if x.dim() and len(x) > 1:
                torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled(block.function, inputs, block.wanted, upstream)


@cache
def _announce() -> None:
    logger.info("compiling the loss's functions of the logits, once for all batch sizes")


def _compile(block: Block) -> Any:
    """And check it, on random logits: those of two views may differ by rounding alone."""
    if len(_compiled) >= _MOST_COMPILED:
        raise RuntimeError(f"{_MOST_COMPILED} others have been compiled")
    _announce()
    # The compiler keeps what it learns, and counts its attempts, by the code object.
    code = _traced.__code__.replace(co_name=f"block_{len(_compiled)}_{len(_failed)}")
    compiled = torch.compile(FunctionType(code, globals()), fullgraph=True, options=_OPTIONS)
    # The kernels are shaped for the first size that they see. Only an offset of 0 stands for any.
    first = [
        x.as_strided(x.shape, x.stride(), 0) if n in block.logits else x.clone()
        for n, x in enumerate(block.inputs)
    ]
    _call(compiled, block._replace(inputs=first))

    inputs = [x[:_CHECKED_ROWS] if x.dim() else x for x in block.inputs]
    random = torch.Generator().manual_seed(0)
    for n in block.logits:
        drawn = torch.randn(inputs[n].shape, generator=random, device="cpu")
        inputs[n] = inputs[n].new_empty_strided(drawn.shape, inputs[n].stride()).copy_(drawn)
    upstream = [torch.ones_like(x[:_CHECKED_ROWS]) for x in block.upstream]
    trial = block._replace(inputs=inputs, upstream=upstream)
    tolerance = max(1e-3, 16 * torch.finfo(inputs[block.logits[0]].dtype).eps)
    for expected, found in zip(_eager(trial), _call(compiled, trial), strict=True):
        if any(differ(*pair, tolerance) for pair in zip(expected, found, strict=True)):
            raise RuntimeError("it gives other values when compiled")
    return compiled

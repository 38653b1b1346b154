"""What a step would cost on a GPU, counted without one.

A step runs on the meta device, where tensors have shapes and no data, and every operation that
reaches torch's dispatcher is charged as one launch that reads its inputs and writes its outputs
once. A Triton kernel is charged the loads and stores that one of its programs makes under the
interpreter, times its grid, or its compiled loop's instructions if those take longer. PyTorch's own
kernels are taken to reach the memory's bandwidth. Caches are not modelled, for anyone.
`inductor` charges what `torch.compile` makes.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from benchmarks.harness import Step
from benchmarks.inductor import counted_blocks
from benchmarks.instructions import H100, Gpu, Loop, loop_of
from fairseq_ext.functional._deferred.tensor import DeferredLogits
from fairseq_ext.functional._triton import launchers

# An H100's half-precision products, its memory, and one launch.
FLOPS_PER_SECOND, BYTES_PER_SECOND, SECONDS_PER_LAUNCH = 750e12, H100.bytes_per_second, 4e-6
FP32_FLOPS_PER_SECOND, ATTENTION_FLOPS_PER_SECOND = 60e12, 0.35 * FLOPS_PER_SECOND
# From torch's MultiTensorApply.cuh, before CUDA 13, which allows seven times as many. A launch over
# lists takes so many blocks of so many elements, and so many tensors by the number of lists.
_MOST_BLOCKS, _BLOCK, _MOST_TENSORS = 320, 65536, {1: 110, 2: 64, 4: 36}
_LISTS = {"_foreach_zero_": 1, "_foreach_norm": 1, "_foreach_copy_": 2, "_fused_adamw_": 4}

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm"}
# The products of each. The backward pass makes the scores again.
_ATTENTION = {
    "_scaled_dot_product_efficient_attention": 2,
    "_scaled_dot_product_efficient_attention_backward": 5,
}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_ONLY_WRITE = {"fill_", "zero_", "zeros_like", "ones_like", "full_like"}
_ONLY_WRITE |= {"new_zeros", "new_ones", "new_full", "copy_"}
# These touch as much of their first argument as they return, or as they are given to put there.
_PICK = {"gather", "index", "index_select", "embedding", "nll_loss_forward", "_ctc_loss"}
_PUT = {"scatter_", "scatter_add_", "index_copy_", "index_add_", "index_put_"}
_NEEDS_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "bincount"}
_resize = torch.UntypedStorage.resize_


class Launch(NamedTuple):
    """Of one of our kernels."""

    name: str
    arguments: Any
    settings: dict[str, Any]
    logits: int
    """How many it reads."""
    bytes: int

    def loop(self, gpu: Gpu) -> Loop:
        return loop_of(gpu, self.name, self.arguments, self.settings)

    def headroom(self, gpu: Gpu) -> float:
        """Its traffic's time over its instructions'. From 1 on, the memory is the limit."""
        return self.bytes / gpu.bytes_per_second / (self.logits * self.loop(gpu).seconds(gpu))


@dataclass
class Cost:
    multiply_adds: int = 0
    product_seconds: float = 0.0
    """Each product takes the longer of its arithmetic and its operands' traffic."""
    bytes: int = 0
    """Moved outside the products."""
    launches: int = 0
    host_waits: int = 0
    peak_bytes: int = 0
    """Allocated during the step, the gradients included."""
    kernels: list[Launch] = field(default_factory=list)

    @property
    def modelled_seconds(self) -> float:
        stalled = sum(x.bytes * max(0, 1 / x.headroom(H100) - 1) for x in self.kernels)
        traffic = (self.bytes + stalled) / BYTES_PER_SECOND
        return self.product_seconds + traffic + self.launches * SECONDS_PER_LAUNCH


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _size(tree: Any) -> int:
    """In bytes on the device. A broadcast dimension is read once."""
    return sum(
        x.itemsize * math.prod(n if step else min(n, 1) for n, step in zip(x.shape, x.stride()))  # noqa: B905
        for x in _tensors(tree)
        if x.is_meta
    )


def launches_over(sizes: Sequence[int], lists: int) -> int:
    """How many CUDA makes of one operation on `lists` lists, of tensors of these sizes."""
    launches = tensors = blocks = 0
    for size in filter(None, sizes):
        full, blocks = divmod(blocks + math.ceil(size / _BLOCK), _MOST_BLOCKS)
        # What is left of a tensor that fills a launch is the first of the next.
        launches, tensors = launches + full, min(1, blocks) if full else tensors + 1
        if tensors == _MOST_TENSORS[lists]:
            launches, tensors, blocks = launches + 1, 0, 0
    return launches + bool(blocks)


def _ctc_results(name: str, args: Any) -> Any:
    """The meta device has no CTC."""
    if name.endswith("backward"):
        return torch.empty_like(args[1])
    (frames, utterances, _), labels = args[0].shape, args[1].shape[1]
    return args[0].new_empty(utterances), args[0].new_empty(utterances, frames, 2 * labels + 1)


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool) -> Tensor:
    bias = None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(q, k, v, bias, True, dropout, causal)[0]


@contextmanager
def _as_on_cuda() -> Iterator[None]:
    """CUDA has one kernel for dropout and one for attention, and its softmax widens as it reads."""

    def on_cuda(usual: Any, widening: Any) -> Any:
        def softmax(logits: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
            if (logits.dtype, dtype) == (torch.float16, torch.float32):
                return widening(logits, dim, True)
            return usual(logits, dim, dtype=dtype)

        return softmax

    # `F.softmax` and `F.log_softmax` call these methods.
    with (
        patch.multiple(
            Tensor,
            softmax=on_cuda(torch.softmax, torch._softmax),
            log_softmax=on_cuda(torch.log_softmax, torch._log_softmax),
        ),
        patch.multiple(F, dropout=_dropout, scaled_dot_product_attention=_attention),
    ):
        yield


class Counter(TorchDispatchMode):
    """Charges `cost` with what runs on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        # Targets, and what is made of them alone, keep their values: shapes depend on those.
        self._values: Any = WeakTensorKeyDictionary()
        self._storages: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self.restart()

    def restart(self, keep_memory: bool = False) -> None:
        """With `keep_memory`, what was allocated earlier counts towards the peak too."""
        if not keep_memory:
            self._storages, self._allocated = {}, 0
        self.cost, self._previous = Cost(peak_bytes=self._allocated), ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DeferredLogits in types:
            return NotImplemented  # what they then run is charged
        kwargs = kwargs or {}
        if func is torch.ops.aten.scatter_add.default and self._previous == "new_zeros":
            # `gather`'s backward pass works in place unless a dispatch mode, like this, watches.
            func = torch.ops.aten.scatter_add_.default
        name, inputs = func.overloadpacket.__name__, _tensors((args, kwargs))
        self._previous, result = name, self._run(func, name, args, kwargs)
        if any(tensor.is_meta for tensor in (*inputs, *_tensors(result))):
            self._track_memory(inputs, _tensors(result))
            if name.startswith(("_foreach_", "_fused_")):
                self._charge_lists(name, args, kwargs)
            elif not func.is_view and name not in _NO_KERNEL:
                self._charge(name, args, kwargs, result)
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        inputs, device = _tensors((args, kwargs)), kwargs.get("device")
        on_device = [tensor for tensor in inputs if tensor.is_meta]
        if not on_device:
            result = func(*args, **kwargs)
            if inputs and name == "_to_copy" and result.is_meta:
                self._values[result] = inputs[0].to(result.dtype)
                self.cost.host_waits += not kwargs.get("non_blocking")
            return result
        if name.startswith("_ctc_loss"):
            return _ctc_results(name, args)
        masked = name.startswith("index") and any(x.dtype == torch.bool for x in _tensors(args[1]))
        to_host = name == "_to_copy" and device is not None and device.type == "cpu"
        waits = name in _NEEDS_VALUES or masked or to_host
        self.cost.host_waits += waits
        if not all(tensor in self._values for tensor in on_device):
            if masked:
                args = (args[0], [y for x in args[1] for y in self._as_indices(x)], *args[2:])
            # Stock's speech heads ask whether any negative is the positive, and one always is.
            asks = name == "_local_scalar_dense" and inputs[0].dtype == torch.bool
            return asks or func(*args, **kwargs)
        known_args, known_kwargs = tree_map_only(
            Tensor, lambda x: self._values.get(x, x), (args, kwargs)
        )
        if name in _NO_KERNEL or name.startswith("new_"):
            return func(*args, **kwargs)
        values = func(*known_args, **{**known_kwargs, **({"device": "cpu"} if device else {})})
        if to_host or not _tensors(values):
            return values
        result = values.to("meta") if waits else func(*args, **kwargs)
        self._values.update(zip(_tensors(result), _tensors(values), strict=True))
        return result

    def _as_indices(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype != torch.bool or index not in self._values:
            return [index]
        return [x.to("meta") for x in self._values[index].nonzero(as_tuple=True)]

    def _track_memory(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs if tensor.is_meta):
            if (key := id(storage)) not in given and key not in self._storages:
                size = storage.nbytes()
                self._storages[key] = size, weakref.ref(storage, partial(self._free, key))
                self._allocated += size
        self.cost.peak_bytes = max(self.cost.peak_bytes, self._allocated)

    def resize(self, storage: Any, size: int) -> Any:
        """`storage.resize_`, which does not reach the dispatcher."""
        if known := self._storages.get(id(storage)):
            self._storages[id(storage)] = size, known[1]
            self._allocated += size - known[0]
        return _resize(storage, size)

    def _free(self, key: int, _: object) -> None:
        self._allocated -= self._storages.pop(key)[0]

    def _charge_lists(self, name: str, args: Any, kwargs: Any) -> None:
        cost, lists = self.cost, args[: _LISTS[name]]
        cost.launches += launches_over([x.numel() for x in args[0]], len(lists))
        cost.bytes += _size(lists)
        if name == "_foreach_norm":
            # It zeroes the blocks' sums first, and adds them up afterwards, 400 tensors a launch.
            cost.launches += 1 + math.ceil(len(args[0]) / 400)
        if name == "_fused_adamw_":
            # It writes the gradient too, if it has unscaled it.
            cost.bytes += _size(lists) - _size(args[1]) * (kwargs.get("grad_scale") is None)

    def _charge(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        cost, written = self.cost, _size(result)
        others = _size((args[1:], {key: x for key, x in kwargs.items() if key != "out"}))
        cost.launches += 1
        if name in _PRODUCTS:
            a, b = _tensors(args)[-2:]
            multiply_adds = a.numel() * b.shape[-1]
            added = _size(args[0]) if "add" in name and kwargs.get("beta", 1) else 0
            traffic = (_size((a, b)) + added + written) / BYTES_PER_SECOND
            cost.multiply_adds += multiply_adds
            rate = FP32_FLOPS_PER_SECOND if a.dtype == torch.float32 else FLOPS_PER_SECOND
            cost.product_seconds += max(2 * multiply_adds / rate, traffic)
        elif name in _ATTENTION:
            query, key = args[name.endswith("backward") :][:2]
            flops = 2 * _ATTENTION[name] * query.numel() * key.shape[-2]
            traffic = (_size(args[0]) + others + written) / BYTES_PER_SECOND
            cost.product_seconds += max(flops / ATTENTION_FLOPS_PER_SECOND, traffic)
        elif name in _ONLY_WRITE:
            cost.bytes += others + written
        elif name in _PICK:
            cost.bytes += others + 2 * written
        elif name in _PUT:
            cost.bytes += others + _size(_tensors(args)[-1]) * (2 if "add" in name else 1)
        else:
            cost.bytes += _size(args[:1]) + others + written
            if name.endswith("softmax") and not args[0].is_contiguous():
                cost.bytes += 2 * _size(args[0])


@contextmanager
def _counted_kernels(counter: Counter) -> Iterator[None]:
    launch = launchers._launch

    def counted_launch(name: str, programs: int, *arguments: Any, **settings: Any) -> None:
        from triton.runtime import interpreter

        moved = []

        def load(_: Any, mask: Any, __: Any, dtype: Any) -> Any:
            moved.append(int(mask.sum()) * np.dtype(dtype).itemsize)
            return np.ones(mask.shape, dtype)

        def store(_: Any, values: Any, mask: Any) -> None:
            moved.append(int(mask.sum()) * values.itemsize)

        # No memory is touched, so one row on the CPU can stand in for any tensor.
        stand_ins = tree_map_only(
            Tensor, lambda x: torch.empty(x.shape[-1:], dtype=x.dtype), arguments
        )
        with patch.multiple(interpreter._interpreter, load=load, store=store):
            launch(name, 1, *stand_ins, **settings)
        planes = settings.get("VIEWS", 1) + settings.get("TEACHERS", 0)
        logits = programs * planes * arguments[0].shape[-1]
        counter.cost.kernels.append(
            Launch(name, stand_ins, settings, logits, programs * sum(moved))
        )
        counter.cost.bytes += programs * sum(moved)
        counter.cost.launches += 1

    with patch.object(launchers, "_launch", counted_launch):
        yield


@contextmanager
def counting(counter: Counter) -> Iterator[None]:
    """For our kernels, TRITON_INTERPRET must be 1 before Triton is imported."""
    resize = patch.object(torch.UntypedStorage, "resize_", lambda *x: counter.resize(*x))
    with counter, resize, _as_on_cuda(), _counted_kernels(counter), counted_blocks(counter):
        yield


def count(make_step: Callable[[], Step]) -> Cost:
    """The cost of the step that `make_step` builds on the meta device."""
    with counting(counter := Counter()):
        step = make_step()
        step()  # what is done once per process is not a step's cost
        counter.restart()
        step()
    return counter.cost

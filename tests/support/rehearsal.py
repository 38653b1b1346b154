"""CPU storage that reports itself as `cuda`. It shows where tensors are, and is no GPU run.

Mixing devices raises, and whatever would make the host wait for a GPU is recorded. The patches last
for the process, so call `start` only in one from `launch`.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
waits = []
"""The line behind each wait. Those in a model's own code are left out: any criterion has them."""
_paused = []

_FACTORIES = ("arange", "empty", "full", "linspace", "ones", "rand", "randint", "randn", "zeros")
_FACTORIES += ("empty_strided",)
_NEED_VALUES = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "_unique2")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# These take their lengths from the host.
_CTC = ("_ctc_loss", "_ctc_loss_backward")
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm")
_MAY_MIX = (*_CTC, "_pack_padded_sequence")


def _storage(tensor):
    with torch._C.DisableTorchFunction():  # or deferred logits would be built
        return tensor.untyped_storage()


def place(tensor):
    """None for what torch's own C++ has just made, which may be meant for either."""
    return getattr(_storage(tensor), "place", None)


def _put(tensor, device):
    _storage(tensor).place = device
    return tensor


def _wait():
    frame = sys._getframe()
    while (
        frame.f_code.co_filename == __file__
        or "/torch/" in frame.f_code.co_filename
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    line = f"{frame.f_code.co_filename.rpartition('/fairseq')[2]}:{frame.f_lineno}"
    caller = frame.f_back if line.startswith("/utils.py") else frame
    caller = caller.f_back if "/compat/" in caller.f_code.co_filename else caller
    if not any(
        part in caller.f_code.co_filename for part in ("/fairseq/models/", "/fairseq/modules/")
    ):
        waits.append(line)


def _device(name):
    return CUDA if isinstance(name, int) or torch.device(name).type == "cuda" else CPU


def _as_tf32(x):
    """Ten bits of the mantissa are kept."""
    return (x.view(torch.int32) & -(2**13)).view(x.dtype) if x.dtype == torch.float32 else x


class _Devices(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for deferred in (kind for kind in types if hasattr(kind, "_node")):
            # What they then run is checked. torch's C++ names the storage's true device.
            options = {key: x for key, x in (kwargs or {}).items() if key != "device"}
            with self:
                return deferred.__torch_dispatch__(func, types, args, options)
        name = func.overloadpacket.__name__
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        given = [x for x in given if not x.is_meta]
        on_device = any(place(x) == CUDA for x in given)
        on_host = [x for x in given if place(x) == CPU and x.dim()]
        writes_to_host = name.endswith("_") and given and place(given[0]) == CPU
        indexing = name in _INDEXING and place(given[0]) != CPU
        if func.namespace == "c10d" and not _paused and any(place(x) == CPU for x in given):
            raise RuntimeError(f"{func} was given a cpu tensor, which NCCL would refuse")
        if on_device and not _paused:
            if (on_host or writes_to_host) and not (name in ("copy_", *_MAY_MIX) or indexing):
                raise RuntimeError(f"{func} was given tensors on both cuda and cpu")
            masks = indexing and any(x is not None and x.dtype == torch.bool for x in args[1])
            sized_by_values = name == "repeat_interleave" and "output_size" not in (kwargs or {})
            if on_host or masks or sized_by_values or name in (*_NEED_VALUES, *_CTC):
                _wait()
        if on_device and name in _PRODUCTS and torch.backends.cuda.matmul.allow_tf32:
            args = (*args[:-2], *map(_as_tf32, args[-2:]))
        result = func(*args, **(kwargs or {}))
        if name == "_pack_padded_sequence":
            _put(result[1], CPU)
        where = CUDA if on_device else CPU if any(map(place, given)) else None
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and place(tensor) is None:
                _put(tensor, where)
        return result


@contextmanager
def _unchecked():
    _paused.append(True)
    try:
        yield
    finally:
        _paused.pop()


def _is_pinned(tensor):
    """Out of other memory a copy may block, whatever it was asked."""
    return getattr(_storage(tensor), "pinned", False)


def _pinned(tensor, *_):
    assert not tensor.is_cuda, "only a cpu tensor can be pinned"
    copy = _put(tensor.clone(), CPU)
    _storage(copy).pinned = True
    return copy


def _moved(tensor, device, non_blocking=False):
    if device == (place(tensor) or CPU):
        return tensor
    if device == CPU or not (non_blocking and _is_pinned(tensor)):
        _wait()
    copy = _put(tensor.clone(), device)
    if copy.requires_grad:
        copy.register_hook(lambda gradient: _put(gradient.clone(), place(tensor)))
    return copy


def _patch_tensors():
    to, numpy, tolist = Tensor.to, Tensor.numpy, Tensor.tolist

    @wraps(to)
    def to_anywhere(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        if args and isinstance(args[0], int):
            args = (CUDA, *args[1:])
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = CUDA
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        layout = layout or torch.preserve_format
        tensor = to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)
        return tensor if device is None else _moved(tensor, _device(device), non_blocking)

    def numpy_of_host(tensor, **options):
        assert not tensor.is_cuda, "a cuda tensor has no numpy()"
        return numpy(tensor, **options)

    def tolist_of_any(tensor):
        if tensor.is_cuda:
            _wait()
        return tolist(tensor)

    def wrapper_anywhere(*args, device, **options):
        return _put(wrapper(*args, **options), device)

    wrapper, Tensor._make_wrapper_subclass = Tensor._make_wrapper_subclass, wrapper_anywhere
    Tensor.device = property(lambda x: CPU if _paused else place(x) or CPU)
    Tensor.is_cuda = property(lambda x: x.device == CUDA)
    Tensor.is_cpu = property(lambda x: x.device == CPU)
    Tensor.to, Tensor.numpy, Tensor.tolist = to_anywhere, numpy_of_host, tolist_of_any
    Tensor.cpu = lambda x: x.to(CPU)
    Tensor.cuda = lambda x, device=None, non_blocking=False: _moved(x, CUDA, non_blocking)
    Tensor.type_as = lambda x, other: x.to(other)
    new_tensor = Tensor.new_tensor
    Tensor.new_tensor = lambda x, data, **how: _put(new_tensor(x, data, **how), CPU).to(x.device)


def _patch_factory(name, from_data=False):
    make = getattr(torch, name)

    @wraps(make)
    def make_anywhere(*args, device=None, **kwargs):
        if device == "meta":
            return make(*args, device=device, **kwargs)
        tensor = make(*args, **kwargs)
        if not from_data:
            return _put(tensor, _device(device or CPU))
        tensor = tensor if place(tensor) else _put(tensor, CPU)
        return tensor if device is None else tensor.to(device)

    setattr(torch, name, make_anywhere)


def _patch_kernels():
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def run_on_device(kernel, *args, **kwargs):
        assert all(x.is_cuda for x in args if isinstance(x, Tensor)), "a kernel got a cpu tensor"
        with _unchecked(), _disable_current_modes():
            return run(kernel, *args, **kwargs)

    InterpretedFunction.run = run_on_device


def _patch_autocast():
    """The CPU's stands in for CUDA's. It casts the same products, and widens fewer operations."""

    def on_cpu(function):
        def call(*args, **options):
            return function(*("cpu" if x == "cuda" else x for x in args), **options)

        return call

    torch.autocast.__init__ = on_cpu(torch.autocast.__init__)
    torch.is_autocast_enabled = on_cpu(torch.is_autocast_enabled)
    torch.get_autocast_dtype = on_cpu(torch.get_autocast_dtype)


def _patch_loader():
    """A DataLoader pins its batches only where torch's C++ finds an accelerator."""
    from fairseq import utils

    move = utils.move_to_cuda
    utils.move_to_cuda = lambda sample, **how: move(
        utils.apply_to_sample(lambda x: x if x.is_cuda else _pinned(x), sample), **how
    )


def start():
    _patch_loader()
    _patch_tensors()
    _patch_kernels()
    for name in _FACTORIES:
        _patch_factory(name)
    for name in ("tensor", "as_tensor", "from_numpy"):
        _patch_factory(name, from_data=True)
    card = SimpleNamespace(name="none", major=8, minor=0, total_memory=2**30)
    answers = {
        "is_available": True,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "device": nullcontext(),
        "get_device_properties": card,
        "get_device_capability": (8, 0),
        "max_memory_allocated": 0,
        "get_rng_state": torch.get_rng_state(),
    }
    silent = (
        "set_device",
        "empty_cache",
        "reset_peak_memory_stats",
        "set_rng_state",
    )
    for name, answer in (answers | dict.fromkeys(silent)).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name, dtype in (("DoubleTensor", torch.float64), ("ByteTensor", torch.uint8)):
        setattr(torch.cuda, name, partial(torch.zeros, dtype=dtype, device=CUDA))
    # It chooses the device that suits the back end.
    dist.all_gather_object = _unchecked()(dist.all_gather_object)
    Tensor.pin_memory = _pinned
    _patch_autocast()
    # On some processors its LSTM has no fp16, which autocast asks for.
    torch.backends.mkldnn.enabled = False
    generator = torch.Generator
    torch.Generator = type("Generator", (generator,), {"__new__": lambda *_, **__: generator()})
    _Devices().__enter__()

"""The formulas written plainly, and the rule for how close we must come."""

import gc
import importlib.util
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.commands import NO_CASE

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
HAS_TRITON = importlib.util.find_spec("triton") is not None
on_devices = pytest.mark.parametrize("device", DEVICES)

# How far our error may exceed the plain computation's in the same dtype: (values, gradients).
ALLOWANCE = {
    torch.float64: (1e-12, 1e-12),
    torch.float32: (1e-5, 5e-4),
    torch.float16: (1e-3, 1e-3),
    torch.bfloat16: (1e-2, 1e-2),
}

_RARELY = pytest.mark.sampled(NO_CASE)
# Triton runs on the GPU if there is one, and else under its interpreter. It has no fp64.
on_backends = pytest.mark.parametrize(
    ("backend", "device", "dtype"),
    [("torch", device, dtype) for device in DEVICES for dtype in ALLOWANCE]
    + [
        pytest.param("triton", DEVICES[-1], dtype, marks=_RARELY if dtype == torch.bfloat16 else ())
        for dtype in list(ALLOWANCE)[1:]
        if HAS_TRITON
    ],
)
# For models on the CPU, where the kernels run only under the interpreter.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and HAS_TRITON
on_cpu_backends = pytest.mark.parametrize("backend", ["torch", *["triton"] * INTERPRETED])


def widened(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def token_losses(logits, target, label_smoothing=0.0, smooth_over="all", z_loss=0.0, ignore=-100):
    logits, classes, live = widened(logits), logits.shape[-1], target != ignore
    hit = torch.nn.functional.one_hot(target * live, classes).to(logits.dtype)
    rest = 1 / classes if smooth_over == "all" else (1 - hit) / (classes - 1)
    wanted = (1 - label_smoothing) * hit + label_smoothing * rest
    loss = -(wanted * logits.log_softmax(-1)).sum(-1) + z_loss * logits.logsumexp(-1) ** 2
    return loss * live


def kl(logits_p, logits_q):
    log_p, log_q = widened(logits_p).log_softmax(-1), widened(logits_q).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def symmetric(a, b):
    return kl(a, b) + kl(b, a)


def jsd(logits_p, logits_q):
    mean = (widened(logits_p).softmax(-1) + widened(logits_q).softmax(-1)).log()
    return (kl(logits_p, mean) + kl(logits_q, mean)) / 2


DIVERGENCES = {"forward": kl, "reverse": lambda teacher, view: kl(view, teacher), "jsd": jsd}


def objective(
    views,
    teachers,
    likelihood,
    *,
    scored=1,
    kl_weight=0,
    alpha=0,
    temperature=1,
    divergence="forward",
):
    """The loss per position, the views' KL and the scored views' divergence from the teachers."""
    views, loss, taught = [widened(view) for view in views], 0, 0
    for view in views[:scored]:
        if teachers:
            each = [(widened(t).detach() / temperature).log_softmax(-1) for t in teachers]
            mean = torch.stack(each).logsumexp(0)
            taught = taught + DIVERGENCES[divergence](mean, view / temperature)
        loss = loss + (1 - alpha) * likelihood(view)
    between = symmetric(*views) if len(views) == 2 else 0
    return loss + alpha * temperature**2 * taught + kl_weight * between, between, taught


def best(losses, live, ratio):
    """Which of the `live` positions drop-worst keeps."""
    kept = int(int(live.sum()) * (1 - ratio))
    return live & (losses.where(live, torch.inf).flatten().argsort().argsort() < kept).view_as(live)


def reduced(losses, target, reduction):
    count = (target != -100).sum().clamp(min=1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def value_and_gradients(function, inputs, dtype=None, scale=1.0):
    """A per-position result is weighted unevenly, so that each upstream gradient matters."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    value = function(*leaves)
    weights = torch.linspace(0.7, 1.9, value.numel(), dtype=torch.float64, device=value.device)
    return value.detach(), *torch.autograd.grad((value.flatten() * weights).sum() * scale, leaves)


def assert_within_budget(ours, plain, inputs, dtype, scale=1.0):
    inputs = [x.to(dtype) for x in inputs]
    exact = value_and_gradients(plain, inputs, torch.float64, scale)
    naive = value_and_gradients(plain, inputs, dtype, scale)
    fused = value_and_gradients(ours, inputs, dtype, scale)
    for index, (want, theirs, got) in enumerate(zip(exact, naive, fused)):
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
        budget = (theirs - want).abs().max() + ALLOWANCE[dtype][index > 0] * want.abs().max()
        assert (got - want).abs().max() <= budget, f"output {index}"


def problem(views=1, shape=(3, 7), dim=8, vocab=37, device="cpu"):
    """`[*views, weight, bias]` in fp64, and a target with ignored positions."""
    target = torch.randint(vocab, shape)
    target[torch.rand(shape) < 0.25] = -100
    sizes = [*[(*shape, dim)] * views, (vocab, dim), (vocab,)]
    tensors = [torch.randn(size, dtype=torch.float64) * 0.7 for size in sizes]
    return [tensor.to(device) for tensor in tensors], target.to(device)


_NEED_VALUES = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "_unique2")


def live_bytes():
    """Of the tensors that were made since `gc.freeze`, and that Python can still reach."""
    gc.collect()
    with torch._C.DisableTorchFunction():
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        storages = [x.untyped_storage() for x in tensors if torch._C._has_storage(x) and x.is_cpu]
        return sum({x.data_ptr(): x.nbytes() for x in storages}.values())


class Operations(TorchDispatchMode):
    """Records the products, the largest tensor made, and what would make a GPU's host wait."""

    def __init__(self):
        super().__init__()
        self.multiply_adds = self.largest = self.host_reads = 0
        self.products = []

    def __enter__(self):
        # On the CPU these never reach the dispatcher.
        self._patch = pytest.MonkeyPatch()
        for name in ("tolist", "numpy"):
            self._patch.setattr(torch.Tensor, name, self._counted(getattr(torch.Tensor, name)))
        return super().__enter__()

    def __exit__(self, *exception):
        self._patch.undo()
        return super().__exit__(*exception)

    def _counted(self, read):
        def counted(tensor):
            self.host_reads += 1
            return read(tensor)

        return counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "_node") for kind in types):
            return NotImplemented  # what deferred logits then run is recorded
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_"):
            left, right = [x for x in args if isinstance(x, torch.Tensor)][-2:]
            self.multiply_adds += left.numel() * right.shape[1]
            self.products.append((left, right, result))
        masks = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.host_reads += masks or name in _NEED_VALUES
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result

"""GELU skips its round trip through fp32 under a fused criterion, and nothing else changes."""

import copy
import gc
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fairseq.modules import gelu
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fairseq_ext.adapters.model import activations, direct_gelu
from tests.support.commands import TRANSFORMER
from tests.support.models import CMLM, build, gradients

pytestmark = pytest.mark.skipif(not activations._saving_hooks, reason="needs torch 2.8")
aten = torch.ops.aten


class AsOnCuda(TorchDispatchMode):
    """CUDA's kernels widen each number, apply one formula and round once."""

    def __init__(self, error=0):
        super().__init__()
        self.seen, self.error = [], error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DeferredLogits" for kind in types):
            return NotImplemented
        if func not in (aten.gelu.default, aten.gelu_backward.default):
            return func(*args, **(kwargs or {}))
        dtype = args[0].dtype
        self.seen.append(dtype)
        error = self.error * (dtype != torch.float32 and func is aten.gelu_backward.default)
        return (func(*(x.float() for x in args)) * (1 + error)).to(dtype)


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(activations, "_DEVICES", ("cpu",))
    activations.gelu_is_exact.cache_clear()
    yield
    activations.gelu_is_exact.cache_clear()


class Layer(nn.Module):
    def __init__(self, function=gelu):
        super().__init__()
        self.activation_fn = function

    def forward(self, x):
        return self.activation_fn(x)


def numbers(dtype=torch.half):
    return torch.linspace(-4, 4, 64).to(dtype).requires_grad_()


def last_dtype(layer, x, error=0):
    with AsOnCuda(error) as kernels, direct_gelu(layer):
        layer(x)
    return kernels.seen[-1]


FUSED = f"{TRANSFORMER} --criterion fused_label_smoothed_cross_entropy"


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        (FUSED, torch.half),
        (f"{FUSED} --checkpoint-activations", torch.half),
        (f"{CMLM} --criterion fused_nat_loss", torch.bfloat16),
    ],
    ids=["drop-in", "checkpointed", "any name"],
)
def test_the_loss_the_gradients_and_the_random_stream_keep_every_bit(data, flags, dtype):
    flags += " --activation-fn gelu --dropout 0.2 --activation-dropout 0.2"
    task, model, criterion, sample = build(data, flags)
    if "nat_loss" in flags:
        sample["prev_target"] = task.inject_noise(sample["target"])
    model.to(dtype)
    stored, results = copy.deepcopy(model.state_dict()), []
    for devices in ((), (), ("cpu",)):
        activations._DEVICES = devices
        activations.gelu_is_exact.cache_clear()
        torch.manual_seed(3)
        with AsOnCuda() as kernels:
            activations.gelu_is_exact(torch.device("cpu"), dtype)
            kernels.seen.clear()
            loss = criterion(model, sample)[0]
            assert set(kernels.seen) == {dtype if devices else torch.float32}
            results.append((loss, gradients(loss, model), torch.get_rng_state()))
    torch.testing.assert_close(results[2], results[1], rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    assert model.decoder.layers[0].activation_fn is gelu


def test_a_stock_criterion_keeps_the_round_trip(data):
    _, model, criterion, sample = build(
        data, f"{FUSED} --activation-fn gelu".replace("fused_l", "l")
    )
    with AsOnCuda() as kernels:
        criterion(model.half(), sample)
    assert set(kernels.seen) == {torch.float32}


def test_a_kernel_whose_gradient_differs_is_not_used():
    assert last_dtype(Layer(), numbers(), error=1e-4) == torch.float32


def test_the_cpu_and_fp64_keep_the_round_trip(monkeypatch):
    assert last_dtype(Layer(), numbers(torch.double)) == torch.float32
    monkeypatch.undo()
    assert last_dtype(Layer(), numbers()) == torch.float32


def test_an_edited_function_is_left_alone():
    def gelu(x):
        return torch.nn.functional.gelu(x.float(), approximate="tanh").type_as(x)

    def silu(x):
        return torch.nn.functional.silu(x.float()).type_as(x)

    for function in (gelu, silu, F.gelu, partial(gelu), nn.GELU()):
        with direct_gelu(layer := Layer(function)):
            assert layer.activation_fn is function
    layer = Layer()
    assert last_dtype(layer, numbers()) == torch.half
    layer.activation_fn = silu
    with direct_gelu(layer):
        assert layer.activation_fn is silu


def test_the_function_comes_back_after_an_error_and_the_model_can_be_freed():
    layer = Layer()
    with pytest.raises(ZeroDivisionError), direct_gelu(layer), direct_gelu(layer):
        layer(1 / 0)
    assert layer.activation_fn is gelu
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_torchs_checkpoint_can_run_the_layer_again_afterwards():
    layer, x = Layer(), numbers()
    with AsOnCuda():
        with direct_gelu(layer):
            y = checkpoint(layer, x, use_reentrant=False)
        assert torch.equal(*(torch.autograd.grad(z.sum(), x)[0] for z in (y, gelu(x))))


def test_a_layer_costs_no_further_python_call():
    def calls(layers, context):
        model, x, events = nn.Sequential(*(Layer() for _ in range(layers))), numbers(), []
        for _ in range(2):
            events.clear()
            sys.setprofile(lambda _, event, __: events.append(event))
            with context(model):
                model(x)
            sys.setprofile(None)
        return events.count("call")

    ours, stock = (calls(9, x) - calls(1, x) for x in (direct_gelu, nullcontext))
    assert ours == stock > 0


@pytest.mark.slow
def test_a_compiled_layer_is_one_graph_and_is_compiled_once():
    torch.compiler.reset()
    graphs, x = [], numbers()
    layer = torch.compile(Layer(), backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(2):
        with direct_gelu(layer):
            assert torch.equal(layer(x), gelu(x))
    assert len(graphs) == 1

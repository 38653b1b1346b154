"""Deferred logits beside the rest of torch: no wrong result, no hang, and nothing left behind."""

import gc
import io
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fairseq_ext.functional import Site, deferred_linear, deferring, linear_cross_entropy
from tests.functional.test_deferred import (
    ANSWERED,
    REDUCTIONS,
    D,
    Reversal,
    V,
    classes,
    inputs,
    is_built,
    outcome,
    plain_linear,
    rows,
    several_tiles,  # noqa: F401
    smoothed,
    time_limit,
)
from tests.support.processes import assert_success, launch
from tests.support.references import live_bytes


@pytest.fixture(autouse=True)
def only_new_objects():
    """Or each collection would walk through all that earlier tests have left."""
    gc.freeze()


def is_head(shape):
    return shape == (V, D)


def intercepted(program, dtype=torch.float64):
    """As under `fused_<name>`, against plain logits."""
    with time_limit():
        ours, logits = outcome(F.linear, program, dtype, lambda: deferring(is_head))
    assert type(logits) is not torch.Tensor
    return ours, outcome(plain_linear, program, dtype)[0], logits


def test_a_function_on_a_view_whose_base_was_written_to():
    def program(x, *_):
        flat = rows(x)
        x[..., 1] = -1e4
        return [Reversal.apply(flat).logsumexp(-1)]

    torch.testing.assert_close(*intercepted(program)[:2])


@pytest.mark.parametrize("first", ["argmax", "max", "gather", "unreduced"])
def test_a_first_use_in_inference_mode_leaves_the_loss_its_gradient(first):
    def program(x, *_):
        with torch.inference_mode():
            ANSWERED[first](x), ANSWERED[first](x[torch.tensor([0])].log_softmax(-1) * 1)
        return smoothed(x)

    ours, plain, logits = intercepted(program)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-5)
    assert not is_built(logits)


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x[0, 0].detach().clone()])
def test_saving_and_printing(kept):
    (hidden, weight, *_), file = inputs(), io.BytesIO()
    torch.save(kept(deferred_linear(hidden, weight)), file)
    expected = kept(F.linear(hidden, weight))
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), expected)
    assert repr(kept(deferred_linear(hidden, weight)).detach()) == repr(expected.detach())


def test_a_complex_view():
    hidden, weight, *_ = inputs(sizes=(3, 4, 5, 8))
    ours, plain = (
        torch.view_as_complex(linear(hidden, weight).view(3, 4, 4, 2)) * 1j
        for linear in (deferred_linear, F.linear)
    )
    torch.testing.assert_close(ours, plain)


def reduce_after_the_loss():
    dist.init_process_group("gloo")

    def program(x, *_):
        loss = ANSWERED["cross_entropy"](x)
        dist.all_reduce(x.detach())
        return [loss, x.detach() * 1]

    torch.testing.assert_close(*intercepted(program)[:2])


def test_a_collective_after_the_loss():
    assert_success(launch(reduce_after_the_loss, ranks=2))


@pytest.mark.parametrize("watch", ["retain_grad", "create_graph"])
@pytest.mark.parametrize("use", ["cross_entropy", "max", "gather"])
def test_a_write_after_a_use_changes_no_gradient(use, watch):
    def run(linear):
        hidden, weight, bias, _ = inputs()
        logits = linear(hidden, weight, bias)
        loss = ANSWERED[use](logits).square().sum()
        if watch == "retain_grad":
            logits.retain_grad()
        logits.data.mul_(-3)
        if watch == "create_graph":
            loss = torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()
        loss.backward()
        return hidden.grad, weight.grad

    torch.testing.assert_close(run(deferred_linear), run(F.linear))


def test_a_weight_that_an_unknown_function_writes_to():
    hidden, weight, *_ = inputs()
    expected = F.linear(hidden, weight).detach()
    with deferring(is_head):
        logits = F.linear(hidden, weight)
        weight.detach().numpy()[:] = 0
        torch.testing.assert_close(logits.logsumexp(-1), expected.logsumexp(-1))


@pytest.mark.parametrize("then", [smoothed, lambda x: [x.softmax(-1)]])
def test_an_assignment_that_fp16_cannot_hold(then):
    def program(x, *_):
        x[..., V - 1] = -1e9
        return then(x)[:1]

    torch.testing.assert_close(*intercepted(program, torch.float16)[:2], rtol=2e-2, atol=2e-2)
    with pytest.raises(RuntimeError, match="overflow"):
        deferred_linear(*inputs(torch.float16)[:2]).masked_fill(torch.arange(V) == 1, -1e9)


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x / 1e-4,
        lambda x: x * 1e-7 * 1e7,
        lambda x: x * 30 * 30 * 30,
        lambda x: x / torch.tensor(1e-4),
    ],
)
def test_a_factor_that_fp16_cannot_hold(scale):
    hidden, weight, *_ = inputs(torch.float16)
    ours, plain = (
        scale(linear(hidden, weight).float()).logsumexp(-1)
        for linear in (deferred_linear, F.linear)
    )
    torch.testing.assert_close(ours, plain, rtol=2e-3, atol=0)


class Kernel(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_dlpack(torch.to_dlpack(x)) * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def test_a_function_that_was_bound_before_the_pass():
    kernel = Kernel.apply
    torch.testing.assert_close(*intercepted(lambda x, *_: [kernel(x)])[:2])
    hidden, weight, *_ = inputs()
    torch.testing.assert_close(kernel(deferred_linear(hidden, weight)), 2 * hidden @ weight.T)


@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.func.grad(lambda x: f(x).sum())])
def test_a_transform_with_a_write_after_the_projection(transform):
    def program(x, bias, _):
        return [transform(lambda y: y.clone().mul_(y))(bias.detach()), *smoothed(x)]

    torch.testing.assert_close(*intercepted(program)[:2], rtol=1e-5, atol=1e-5)


def test_torchs_encoder_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, False], [False, True, True]])
    with torch.no_grad(), deferring(is_head):
        assert not encoder(x, src_key_padding_mask=padding)[padding].any()
        assert not is_built(F.linear(*inputs()[:2]))


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_another_default_dtype(default, dtype):
    hidden, weight, *_ = inputs(dtype)
    uses = [ANSWERED[x] for x in ("mean", "unreduced", "cross_entropy")] + [REDUCTIONS["logsumexp"]]
    torch.set_default_dtype(default)
    try:
        ours, plain = (
            [use(linear(hidden, weight)) for use in uses] for linear in (deferred_linear, F.linear)
        )
    finally:
        torch.set_default_dtype(torch.float32)
    tolerance = 64 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance)


def patched_places(head):
    owners = (*torch.autograd.Function.__mro__, nn.MultiheadAttention, torch.Tensor, head)
    return [vars(owner).get(name) for owner in owners for name in ("apply", "forward", "data")]


def test_threads_leave_no_wrapper_behind():
    head, losses = nn.Linear(D, V), []
    hidden, meeting = torch.randn(4, D), threading.Barrier(2, timeout=60)
    gc.collect()
    before = patched_places(head)

    def work():
        for _ in range(30):
            with deferring(is_head, [Site(head, "forward")]):
                meeting.wait()
                logits = head(hidden)
                losses.append((float(logits.detach().logsumexp(-1).sum()), is_built(logits)))

    threads = [threading.Thread(target=work) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    gc.collect()
    assert patched_places(head) == before
    assert losses == [(pytest.approx(head(hidden).logsumexp(-1).sum().item()), False)] * 60


def test_the_mode_may_start_inside_another():
    head = nn.Linear(D, V)
    with deferring(is_head, [Site(head, "forward")]):
        with torch.overrides.BaseTorchFunctionMode(), torch.device("cpu"):
            logits = head(torch.randn(4, D))
        head.weight.data.zero_()
        assert is_built(logits)
    assert not torch._C._len_torch_function_stack()


def smoothed_loss(logits):
    return sum(x.sum() for x in smoothed(logits))


def summed_loss(logits):
    return F.cross_entropy(logits, classes(logits), reduction="sum")


KEPT = {
    "the loss": lambda logits, loss: loss,
    "a value beside the loss": lambda logits, loss: logits.max(-1).values.mean() + logits.mean(),
    "a row": lambda logits, loss: logits[0].detach().clone().cpu(),
    "a row of log-probabilities": lambda logits, loss: logits.log_softmax(-1)[0].data * 1,
    "a row that was built": lambda logits, loss: (
        (logits[0].detach().clone(), logits.cumsum(0))[0] * 1
    ),
    "an entropy": lambda logits, loss: REDUCTIONS["entropy"](logits).sum().detach(),
    "a row of an expression": lambda logits, loss: logits.softmax(-1).detach()[0].sqrt(),
}


@pytest.mark.parametrize("loss_of", [smoothed_loss, summed_loss])
@pytest.mark.parametrize("keep", KEPT)
@pytest.mark.parametrize("borrowed", [True, False])
def test_what_is_kept_of_each_update_holds_no_more_than_itself(borrowed, keep, loss_of):
    head, kept, expected = nn.Linear(32, 100), [], []
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)

    def update():
        hidden = torch.randn(20, 32, requires_grad=True) * 1
        with torch.no_grad():
            plain = head(hidden)
            expected.append(KEPT[keep](plain, loss_of(plain)).tolist())
        with deferring(lambda _: borrowed):
            logits = head(hidden) if borrowed else deferred_linear(hidden, *head.parameters())
            kept.append(KEPT[keep](logits, loss := loss_of(logits)))
        loss.backward()
        optimizer.step()

    update()
    before = live_bytes()
    for _ in range(6):
        update()
    # The graph keeps the leaf and its gradient, as it does with plain logits.
    leaf = 2 * 20 * 32 * 4 * kept[0].requires_grad
    assert live_bytes() - before <= 6 * (leaf + 100 * 4 + 20 * 8 * 4)
    torch.testing.assert_close([x.tolist() for x in kept], expected, rtol=1e-4, atol=1e-4)


def test_rows_that_validation_keeps_hold_no_features():
    head, kept = nn.Linear(32, 100), []

    def after(batches):
        for _ in range(batches):
            with torch.no_grad(), deferring(lambda _: True):
                kept.append(head(torch.randn(200, 32))[0].clone())
        return live_bytes()

    before = after(1)
    assert after(6) - before <= 6 * 100 * 4


def test_a_fused_loss_that_is_kept_holds_nothing_of_its_batch():
    hidden, weight, *_ = inputs(sizes=(30, 40, 5, 23))
    target = classes(torch.empty(30, 40, 23))
    linear_cross_entropy(hidden, weight, target).loss.backward()
    before = live_bytes()
    (loss := linear_cross_entropy(hidden, weight, target).loss).backward()
    assert live_bytes() - before < 100
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_graph_that_is_retained_serves_again():
    hidden, weight, *_ = inputs()
    loss = smoothed_loss(deferred_linear(hidden, weight))
    first = torch.autograd.grad(loss, weight, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()

"""What fp16 asks of the engine: three products, aligned operands, and no gradient lost."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.contenders import Problem
from benchmarks.counter import Counter
from fairseq_ext.functional import (
    contrastive_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_two_view_loss,
)
from fairseq_ext.functional._engine import LogitBounds, Projection, products, tiles
from tests.support.references import (
    DEVICES,
    HAS_TRITON,
    Operations,
    assert_within_budget,
    kl,
    problem,
    symmetric,
    token_losses,
    value_and_gradients,
    widened,
)

DEVICE = DEVICES[-1]
ROWS, DIM, VOCAB = 8, 32, 2003
on_backends = pytest.mark.parametrize("backend", ["torch", *["triton"] * HAS_TRITON])
one_or_several_tiles = pytest.mark.parametrize("tile_rows", [None, 3])


def model(kind):
    """Two views, a weight and a target. A confident model gives the target about 0.9997."""
    target = torch.randint(VOCAB, (ROWS,))
    weight = F.normalize(torch.randn(VOCAB, DIM))
    a = torch.randn(ROWS, DIM) * 0.3 + (22 * weight[target] if kind == "confident" else 0)
    return [x.to(DEVICE) for x in (a, a + 0.05 * torch.randn_like(a), weight, target)]


def fp16_logits(hidden, weight):
    """Rounded even in the fp64 reference: that error is everyone's, and would hide the others."""
    logits = widened(hidden @ weight.T)
    return logits + ((hidden.half() @ weight.half().T) - logits).detach()


def losses(name, target, **how):
    """Ours and the plain formula, as functions of the two views and the weight."""
    kl_weight, smoothing = float(name.partition(" ")[2] or 0), 0.1 * (name == "smoothed")
    z_loss = 0.01 * (name == "z-loss")
    how = {"reduction": "sum", "label_smoothing": smoothing, "z_loss": z_loss, **how}

    def ours(a, b, weight):
        if name.startswith("r3f"):
            return linear_two_view_loss(a, b, weight, target, kl_weight=kl_weight, **how).loss
        if name == "distillation":
            heads = (a, weight, b.detach(), weight.detach())
            result = linear_distillation_loss(*heads, target, alpha=0.9, temperature=8, **how)
        else:
            result = linear_cross_entropy(a, weight, target, **how)
        return result.loss + 0 * b.float().sum()

    def plain(a, b, weight):
        logits, other = fp16_logits(a, weight), fp16_logits(b, weight)
        hard = token_losses(logits, target, smoothing, z_loss=z_loss)
        if name == "distillation":
            return (
                0.1 * hard + 0.9 * 64 * kl(other.detach() / 8, logits / 8)
            ).sum() + 0 * b.float().sum()
        return (hard + kl_weight * symmetric(logits, other)).sum()

    return ours, plain


@pytest.mark.parametrize(
    "backend", ["torch", *[pytest.param("triton", marks=pytest.mark.slow)] * HAS_TRITON]
)
@one_or_several_tiles
@pytest.mark.parametrize("kind", ["confident", "untrained"])
@pytest.mark.parametrize(
    "name", ["plain", "smoothed", "z-loss", "r3f 1", "r3f 100", "r3f 10000", "distillation"]
)
@pytest.mark.sampled("torch|confident-3|untrained-None")
def test_gradients_are_as_accurate_as_stocks_at_any_loss_scale(backend, tile_rows, kind, name):
    *inputs, target = model(kind)
    inputs, scales = [x.half() for x in inputs], [1, 256, 65536]
    ours, plain = losses(name, target, backend=backend, tile_rows=tile_rows)

    def at_each_scale(loss, dtype):
        leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
        value = loss(*leaves)
        return [torch.autograd.grad(value * x, leaves, retain_graph=True) for x in scales]

    compared = 0
    results = (at_each_scale(*pair) for pair in ((plain, torch.double), (plain, torch.half)))
    for exact, stock, fused in zip(*results, at_each_scale(ours, torch.half)):
        if all(x.isfinite().all() for x in stock):
            compared += 1
            for want, theirs, got in zip(exact, stock, fused):
                # The mean too: the largest error says nothing of the many small gradients.
                for size in (torch.max, torch.mean):
                    budget = size((theirs - want).abs()) + 1e-3 * size(want.abs())
                    assert size((got - want).abs()) <= budget
        for want, got in zip(exact, fused):
            assert not got[want.abs() > 70000].isfinite().any(), "an overflow must show"
    assert compared


@on_backends
@one_or_several_tiles
def test_an_overflow_comes_out_as_inf_and_a_lower_scale_cures_it(backend, tile_rows):
    *inputs, target = model("untrained")
    ours, _ = losses("r3f 1e6", target, backend=backend, tile_rows=tile_rows)
    overflowed, cured = (
        value_and_gradients(ours, inputs, torch.half, scale)[1:] for scale in (2**16, 2**-8)
    )
    assert not any(x.isfinite().all() for x in overflowed)
    assert all(x.isfinite().all() and x.any() for x in cured)


@on_backends
def test_a_large_kl_weight_does_not_magnify_the_rounding_of_a_probability_near_one(backend):
    a, b, weight, target = model("confident")
    inputs = [x.half() for x in (1.5 * a, 1.5 * b, weight)]
    ours, plain = losses("r3f 10000", target, backend=backend)
    exact, found = (
        value_and_gradients(loss, inputs, dtype, 256)[2]
        for loss, dtype in ((plain, torch.double), (ours, torch.half))
    )
    assert 0 < (found - exact).abs().mean() < 0.03 * exact.abs().mean()


def test_ignored_rows_and_masked_classes_do_not_spoil_the_scale():
    (a, b, weight, bias), target = problem(views=2, device=DEVICE)
    bias[0], target = -math.inf, target.where(target != 0, 1)

    def loss(a, b, *, tile_rows):
        projection = {"weight": weight.half(), "bias": bias.half(), "tile_rows": tile_rows}
        return linear_two_view_loss(a, b, target=target, kl_weight=3, z_loss=0.1, **projection).loss

    expected = value_and_gradients(partial(loss, tile_rows=None), [a, b], torch.half)
    a[target == -100] = math.nan
    found = value_and_gradients(partial(loss, tile_rows=4), [a, b], torch.half)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def count_products(name, dtype, **how):
    *inputs, target = model("untrained")
    with Operations() as operations:
        value_and_gradients(losses(name, target, **how)[0], inputs, dtype)
    return operations.multiply_adds / (ROWS * DIM * VOCAB)


@one_or_several_tiles
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_no_product_is_added(tile_rows, dtype):
    names = ("smoothed", "z-loss", "r3f 1", "distillation")
    assert [count_products(name, dtype, tile_rows=tile_rows) for name in names] == [3, 3, 6, 4]


def test_only_the_earlier_tiles_of_an_unreduced_loss_are_projected_twice():
    assert count_products("plain", torch.half, tile_rows=4, reduction="none") == 3.5


@pytest.mark.parametrize("name", ["smoothed", "r3f 100"])
def test_a_gpu_whose_torch_cannot_give_a_product_in_fp32(monkeypatch, name):
    for module in (products, tiles):
        monkeypatch.setattr(module, "fp16_products_reach_fp32", lambda device: False)
    monkeypatch.setattr(products, "_has_out_dtype", lambda *_: False)
    monkeypatch.setattr(products, "_PARTIAL_PRODUCT_ELEMENTS", 500 * DIM)
    *inputs, target = model("untrained")
    assert_within_budget(*losses(name, target, tile_rows=4), inputs, torch.half, scale=256)
    assert count_products("plain", torch.half, tile_rows=4) == 3.5


def test_a_gpu_whose_torch_gives_a_product_in_fp32_but_cannot_add_to_one(monkeypatch):
    monkeypatch.setattr(products, "_has_out_dtype", lambda device, dtype, add: not add)
    with Counter():
        hidden, weight, target = Problem(8192, 2304, 256000, 0, torch.half, "meta").inputs()
        with Operations() as operations:
            linear_cross_entropy(hidden, weight, target).loss.backward()
    assert operations.multiply_adds == 3 * 8192 * weight.numel()
    assert {left.dtype for left, _, _ in operations.products} == {torch.half}
    in_fp32 = sum(x.numel() for _, _, x in operations.products if x.dtype == torch.float32)
    assert in_fp32 >= 4 * weight.numel(), "each of the four tiles' share of the weight's gradient"


@pytest.mark.parametrize("tile_rows", [None, 700])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_operand_is_aligned_at_an_odd_vocabulary(tile_rows, dtype):
    """On the meta device, which takes a GPU's path."""

    def tensor(*shape):
        # One element into its storage, as in a flat buffer of parameters.
        flat = torch.empty(math.prod(shape) + 1, dtype=dtype, device="meta")
        return flat[1:].view(shape).requires_grad_()

    leaves = a, b, weight, bias = (
        tensor(1001, 768),
        tensor(1001, 768),
        tensor(50265, 768),
        tensor(50265),
    )
    how = {"bias": bias, "kl_weight": 1, "tile_rows": tile_rows}
    for add in (False, True):  # these trial products are made once, and are not the head's
        products._has_out_dtype(a.device, dtype, add)
    with Counter(), Operations() as operations:
        target = torch.randint(50265, (1001,)).to("meta")
        torch.autograd.grad(linear_two_view_loss(a, b, weight, target, **how).loss, leaves)
    unaligned_work = 0
    for left, right, result in operations.products:
        assert left.dtype == right.dtype == dtype
        lengths = []
        for matrix in (left, right, result):
            offset, stride = matrix.storage_offset(), max(matrix.stride())
            assert offset * matrix.itemsize % 16 == stride * matrix.itemsize % 16 == 0
            lengths.append(matrix.shape[matrix.stride().index(1)] * matrix.itemsize)
        unaligned_work += any(n % 16 for n in lengths) * left.numel() * right.shape[1]
    assert operations.multiply_adds == 6 * 1001 * 768 * 50265
    assert unaligned_work == 6 * 1001 * 768, "the one class left over"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["z-loss", "r3f 1", "distillation"])
def test_one_host_wait_and_a_second_backward_pass_is_the_same(name, dtype):
    *inputs, target = model("untrained")
    for tile_rows in (None, 3):
        leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
        with Operations() as operations:
            loss = losses(name, target, tile_rows=tile_rows)[0](*leaves)
            first = torch.autograd.grad(loss, leaves, retain_graph=True)
        assert operations.host_reads == 1
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)


def test_the_contrastive_loss_over_several_tiles():
    a, b = F.normalize(torch.randn(2, 600, 8), dim=-1)

    def plain(a, b):
        scores = widened(8 * a @ b.T)
        return -(scores.log_softmax(0) + scores.log_softmax(1)).diagonal().mean() / 2

    def ours(a, b):
        return contrastive_loss(a, b, logit_scale=8).loss

    assert_within_budget(ours, plain, [a, b], torch.half, scale=4096)


@on_backends
@pytest.mark.parametrize("name", ["z-loss", "r3f 1", "distillation"])
def test_nothing_to_score(name, backend):
    *inputs, target = model("untrained")
    ours, _ = losses(name, target * 0 - 100, backend=backend)
    assert not any(x.any() for x in value_and_gradients(ours, inputs, torch.half))


def test_running_out_of_memory_is_not_taken_for_a_missing_feature(monkeypatch):
    def fail(*_, **__):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(products, "_multiply_in_fp32", fail)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        products._has_out_dtype.__wrapped__(torch.device("cpu"), torch.float16, True)


@pytest.mark.parametrize("offset", [-3000, 3000])
def test_the_bound_on_the_normaliser_counts_the_bias(offset):
    a, _, weight, _ = (x.half() for x in model("random"))
    bias = torch.full((VOCAB,), offset, dtype=torch.float16, device=DEVICE)
    bound = LogitBounds(Projection((a,), weight, bias), torch.arange(ROWS, device=DEVICE))
    exact = F.linear(a.double(), weight.double(), bias.double()).logsumexp(-1).abs().max()
    assert exact <= bound.log_normalizer < 1.1 * exact

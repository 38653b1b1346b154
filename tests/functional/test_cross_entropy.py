import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.functional import cross_entropy, linear_cross_entropy
from tests.support.references import (
    ALLOWANCE,
    Operations,
    assert_within_budget,
    on_backends,
    on_devices,
    problem,
    reduced,
    token_losses,
    value_and_gradients,
)

OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"label_smoothing": 0.2, "smooth_over": "others", "z_loss": 0.01},
]


def fused(target, **options):
    return lambda h, w, b: linear_cross_entropy(h, w, target, bias=b, **options).loss


@on_backends
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", OPTIONS)
def test_matches_the_formula(backend, device, dtype, reduction, options):
    inputs, target = problem(device=device)

    def plain(logits):
        return reduced(token_losses(logits, target, **options), target, reduction)

    how = {**options, "reduction": reduction, "tile_rows": 4, "backend": backend}
    assert_within_budget(fused(target, **how), lambda *x: plain(F.linear(*x)), inputs, dtype)
    logits = [F.linear(*inputs)]
    assert_within_budget(lambda z: cross_entropy(z, target, **how).loss, plain, logits, dtype)


def test_rows_that_would_collide_in_a_cpus_cache_are_spread(monkeypatch):
    strides, multiply = [], torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda *x, out: (strides.append(out.stride(0)), multiply(*x, out=out))
    )
    inputs, target = [torch.randn(5, 8), torch.randn(1024, 8)], torch.arange(5)
    loss = linear_cross_entropy(*inputs, target, label_smoothing=0.1).loss
    assert strides == [1040]
    torch.testing.assert_close(
        loss, F.cross_entropy(F.linear(*inputs), target, label_smoothing=0.1)
    )


def test_defaults_are_those_of_torch():
    logits, target = torch.randn(9, 5), torch.tensor([0, 1, 2, 3, 4, -100, 1, 1, 0])
    ours = cross_entropy(logits, target, label_smoothing=0.3)
    torch.testing.assert_close(ours.loss, F.cross_entropy(logits, target, label_smoothing=0.3))
    torch.testing.assert_close(ours.nll, F.cross_entropy(logits, target, reduction="sum"))
    assert (ours.correct, ours.count) == ((logits.argmax(-1) == target).sum(), 8)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(reduction):
    inputs, target = problem(shape=(5,), dim=3, vocab=6)
    function = fused(target, **OPTIONS[2], reduction=reduction, tile_rows=2)
    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize(("smooth_over", "expected"), [("others", 0.3618), ("all", 0.2925)])
def test_known_values(smooth_over, expected):
    logits, target = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0])
    loss = cross_entropy(logits, target, label_smoothing=0.1, smooth_over=smooth_over).loss
    assert loss == pytest.approx(expected, abs=1e-4)


def test_fp16_sums_do_not_overflow():
    logits, target = torch.zeros(2, 8192, dtype=torch.float16), torch.tensor([0, 5])
    assert cross_entropy(logits, target, label_smoothing=0.1).loss == pytest.approx(9.011, abs=1e-3)


def test_a_masked_class_is_harmless():
    logits = torch.tensor([[0, 0, -math.inf]], requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([0])).loss
    assert loss.item() == pytest.approx(math.log(2))
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[-0.5, 0.5, 0]]


@on_devices
def test_fp16_gradients_survive_with_loss_scaling(device):
    # Unscaled, most of these gradients are below fp16's smallest number.
    (hidden, weight, bias), target = problem(shape=(64,), vocab=5000, device=device)
    inputs, scale = [hidden * 1e-4, weight, bias], 2.0**14

    def plain(*inputs):
        return reduced(token_losses(F.linear(*inputs), target), target, "mean")

    assert_within_budget(fused(target, tile_rows=16), plain, inputs, torch.float16, scale)


@on_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    (hidden, weight, bias), target = problem(device=device)
    inputs, autocast = (
        [hidden.to(dtype), weight.float(), bias.float()],
        torch.autocast(device, dtype),
    )
    exact = value_and_gradients(fused(target), inputs, torch.float64)
    with Operations() as operations:
        ours = value_and_gradients(autocast(fused(target)), inputs)
    assert operations.multiply_adds
    assert [x.dtype for x in ours] == [torch.float32, dtype, torch.float32, torch.float32]
    for got, want in zip(ours, exact):
        assert (got - want).abs().max() < 3 * ALLOWANCE[dtype][1] * want.abs().max()


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_score(rows, reduction):
    inputs, _ = problem(shape=(rows,), vocab=2000)
    function = fused(torch.full((rows,), -100), label_smoothing=0.1, reduction=reduction)
    assert not any(x.any() for x in value_and_gradients(function, inputs))


@pytest.mark.parametrize("vocab", [7, 1024, 1500])
def test_the_lowest_index_wins_a_tie(vocab):
    logits = torch.randint(3, (200, vocab)).float()
    logits[torch.arange(150), torch.randint(vocab, (150,))] = 4
    logits[:100, -1] = 4
    assert cross_entropy(logits, logits.argmax(-1)).correct == 200
    assert cross_entropy(logits, vocab - 1 - logits.flip(-1).argmax(-1)).correct < 200


@given(st.integers(1, 30), st.integers(0, 5), st.floats(-50, 50), st.integers(0, 999))
def test_tiles_padding_order_and_offset_change_nothing(tile_rows, padding, offset, seed):
    torch.manual_seed(seed)
    (hidden, weight, bias), target = problem(shape=(11,))
    order = torch.randperm(11 + padding)

    def rearranged(h, w, b):
        h = F.pad(h, (0, 0, 0, padding), value=math.nan)[order]
        padded = F.pad(target, (0, padding), value=-100)[order]
        return fused(padded, label_smoothing=0.1, tile_rows=tile_rows)(h, w, b + offset)

    torch.testing.assert_close(
        value_and_gradients(rearranged, [hidden, weight, bias]),
        value_and_gradients(fused(target, label_smoothing=0.1), [hidden, weight, bias]),
    )


@pytest.mark.parametrize(
    ("trained", "grad_enabled", "reduction", "products"),
    [("hw", True, "sum", 3), ("h", True, "sum", 2), ("w", True, "mean", 2)]
    + [("hw", False, "sum", 1), ("hw", True, "none", 3)],
)
def test_no_product_is_wasted(trained, grad_enabled, reduction, products):
    (hidden, weight, _), target = problem()
    expected = reduced(token_losses(F.linear(hidden, weight), target), target, reduction)
    hidden.requires_grad_("h" in trained), weight.requires_grad_("w" in trained)
    with Operations() as operations, torch.set_grad_enabled(grad_enabled):
        loss = linear_cross_entropy(hidden, weight, target, reduction=reduction).loss
        if grad_enabled:
            loss.sum().backward()
    torch.testing.assert_close(loss, expected)
    assert operations.multiply_adds == products * (target != -100).sum() * weight.numel()


def test_holds_one_tile_and_never_waits_per_tile():
    inputs, target = problem(shape=(4096,), dim=4, vocab=1000)
    with Operations() as operations:
        value_and_gradients(fused(target), inputs)
    assert operations.largest <= 4096 * 1000 / 8
    assert operations.host_reads == 1


def test_backward_twice_and_inputs_untouched():
    (hidden, weight, _), target = problem()
    logits = F.linear(hidden, weight).requires_grad_()
    before, loss = logits.detach().clone(), cross_entropy(logits, target).loss * 3
    first = torch.autograd.grad(loss, logits, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), first)
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.tensor([0, 5])}, "target 5 is out of range for a vocabulary of 5"),
        ({"target": torch.tensor([-1, 0])}, "target -1 is out of range"),
        ({"target": torch.tensor([0])}, r"target must have shape \(2,\).* got \(1,\)"),
        ({"target": torch.zeros(2)}, "integer class indices, got torch.float32"),
        ({"weight": torch.zeros(3, 5)}, r"weight must have shape \[V, 3\].* got \(3, 5\)"),
        (
            {"weight": torch.zeros(5, 3).half()},
            "hidden is torch.float32 but weight is torch.float16",
        ),
        ({"bias": torch.zeros(4)}, r"bias must have shape \(5,\), got \(4,\)"),
        ({"label_smoothing": 1.5}, r"label_smoothing must be in \[0, 1\], got 1.5"),
        ({"z_loss": math.nan}, "z_loss must be finite"),
        ({"smooth_over": "rest"}, "smooth_over must be one of all, others, got 'rest'"),
        ({"reduction": "avg"}, "reduction must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"tile_rows": 0}, "tile_rows must be"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {
        "hidden": torch.zeros(2, 3),
        "weight": torch.zeros(5, 3),
        "target": torch.tensor([0, 1]),
    }
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**{**good, **change})

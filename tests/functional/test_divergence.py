import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.functional import linear_distillation_loss, linear_two_view_loss, symmetric_kl
from tests.support.commands import execute
from tests.support.references import (
    ALLOWANCE,
    Operations,
    assert_within_budget,
    kl,
    on_backends,
    on_devices,
    problem,
    reduced,
    symmetric,
    token_losses,
    value_and_gradients,
    widened,
)

SMOOTHING = {"label_smoothing": 0.1, "smooth_over": "others", "z_loss": 0.01}


def fused(target, **options):
    def loss(a, b, weight, bias):
        return linear_two_view_loss(a, b, weight, target, bias=bias, kl_weight=1.7, **options).loss

    return loss


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("kl_on_ignored", [False, True])
def test_two_view_loss_matches_the_formula(reduction, kl_on_ignored):
    """It only calls `linear_objective`, whose tests cover each back end and dtype."""
    inputs, target = problem(views=2)

    def plain(a, b, *projection):
        a, b = F.linear(a, *projection), F.linear(b, *projection)
        divergence = symmetric(a, b) * ((target != -100) | kl_on_ignored)
        return reduced(token_losses(a, target, **SMOOTHING) + 1.7 * divergence, target, reduction)

    ours = fused(
        target,
        **SMOOTHING,
        reduction=reduction,
        kl_on_ignored=kl_on_ignored,
        tile_rows=4,
    )
    assert_within_budget(ours, plain, inputs, torch.float64)


def test_reported_sums():
    (a, b, weight, _), target = problem(views=2, vocab=3)
    result = linear_two_view_loss(a, b, weight, target, kl_weight=0.5, label_smoothing=0.1)
    logits, live = a @ weight.T, target != -100
    torch.testing.assert_close(result.kl, symmetric(logits, b @ weight.T)[live].sum())
    torch.testing.assert_close(result.nll, token_losses(logits, target).sum())
    assert (result.correct, result.count) == ((logits.argmax(-1) == target).sum(), live.sum())


@on_devices
@pytest.mark.parametrize("dtype", ALLOWANCE)
def test_symmetric_kl_matches_the_formula(device, dtype):
    logits = list(torch.randn(2, 3, 5, 40, device=device) * 3)
    assert_within_budget(symmetric_kl, symmetric, logits, dtype)


@pytest.mark.parametrize("noise", [1e-2, 1e-3, 1e-4])
def test_nearly_equal_views_keep_their_precision(noise):
    a = torch.randn(64, 4000) * 2
    inputs = [a, a + noise * torch.randn_like(a)]
    exact = symmetric(*(x.double() for x in inputs))
    errors = [((f(*inputs) - exact) / exact).abs().mean() for f in (symmetric_kl, symmetric)]
    assert errors[0] < min(errors[1] + 1e-5, 1e-2)


def test_gradcheck():
    inputs, target = problem(views=2, shape=(4,), dim=3, vocab=5)
    assert torch.autograd.gradcheck(
        fused(target, **SMOOTHING), [x.requires_grad_() for x in inputs]
    )


@pytest.mark.parametrize("tails", [(-200, -190), (-math.inf, -math.inf)])
def test_vanishing_probabilities(tails):
    inputs = [torch.tensor([[0.0, tail]]) for tail in tails]
    assert all(x.abs().max() < 1e-30 for x in value_and_gradients(symmetric_kl, inputs))


@given(st.floats(0, 20), st.floats(-100, 100), st.integers(0, 999))
def test_kl_is_symmetric_non_negative_and_zero_for_equals(spread, offset, seed):
    torch.manual_seed(seed)
    a, b = torch.randn(2, 6, 9, dtype=torch.float64) * spread
    assert (symmetric_kl(a, b) >= 0).all()
    assert not symmetric_kl(a, a).any()
    torch.testing.assert_close(symmetric_kl(a, b), symmetric_kl(b + offset, a))


def test_six_products_and_none_for_padding():
    inputs, target = problem(views=2)
    with Operations() as operations:
        value_and_gradients(fused(target), inputs)
    assert operations.multiply_adds == 6 * (target != -100).sum() * inputs[2].numel()


@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_score(rows):
    inputs, _ = problem(views=2, shape=(rows,))
    assert not any(x.any() for x in value_and_gradients(fused(torch.full((rows,), -100)), inputs))


def test_mismatched_views_are_named():
    with pytest.raises(ValueError, match=r"logits_a has shape \(2, 3\) but logits_b has shape"):
        symmetric_kl(torch.zeros(2, 3), torch.zeros(2, 4))


def test_the_maths_imports_no_fairseq():
    code = "import sys, fairseq_ext.functional; print({'fairseq', 'hydra'} & set(sys.modules))"
    assert execute(f'python -c "{code}"').stdout.strip() == "set()"


@on_backends
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_distillation_matches_the_formula(backend, device, dtype, reduction):
    inputs, target = problem(device=device)
    teacher = [x.to(dtype) for x in problem(dim=5, device=device)[0]]

    def plain(*inputs):
        student, theirs = F.linear(*inputs), F.linear(*(x.to(inputs[0].dtype) for x in teacher))
        soft = kl(widened(theirs) / 2.5, widened(student) / 2.5) * (target != -100)
        return reduced(
            0.7 * token_losses(student, target, **SMOOTHING) + 0.3 * 2.5**2 * soft,
            target,
            reduction,
        )

    def ours(*inputs):
        how = {**SMOOTHING, "reduction": reduction, "tile_rows": 4, "backend": backend}
        how.update(bias=inputs[2], teacher_bias=teacher[2], alpha=0.3, temperature=2.5)
        return linear_distillation_loss(*inputs[:2], *teacher[:2], target, **how).loss

    assert_within_budget(ours, plain, inputs, dtype)


@pytest.mark.parametrize("tile_rows", [None, 4])
@pytest.mark.parametrize(("scale", "offset"), [(400, 0), (1, 1000)])
def test_two_views_in_bf16_with_logits_near_1000(scale, offset, tile_rows):
    (a, b, weight, bias), target = problem(views=2)

    def plain(a, b, weight, bias):
        views = [torch.nn.functional.linear(x, weight, bias) for x in (a, b)]
        return (token_losses(views[0], target) + symmetric(*views) * (target >= 0)).sum()

    def ours(a, b, weight, bias):
        how = {"bias": bias, "kl_weight": 1.0, "reduction": "sum", "tile_rows": tile_rows}
        return linear_two_view_loss(a, b, weight, target, **how).loss

    assert_within_budget(ours, plain, [a * scale, b * scale, weight, bias + offset], torch.bfloat16)

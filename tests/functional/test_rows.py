"""Losses in plain PyTorch, within the pass of `linear_objective`."""

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.functional import LOG_PROBS, RowLoss, Terms, linear_objective
from tests.functional.test_objective import MIXES, Mix, both_backends
from tests.support.references import (
    assert_within_budget,
    best,
    on_backends,
    problem,
    reduced,
    value_and_gradients,
)

OWN = torch.arange(20.0).view(2, 5, 2) / 20


def formula(first, last, target, own):
    return (first.softmax(-1) * last.tanh()).sum(-1) * own[..., 1] + first.mean(-1) * (target % 3)


def function(rows):
    first, target = rows.logits, rows.target
    return formula(first, rows.second_logits, target, rows.inputs["own"].to(first.dtype))


def scribble(rows):
    """What one function does to its rows must reach no other."""
    rows.target.zero_()
    return rows.logits.mul_(2).logsumexp(-1)


def plain(mix, *inputs):
    views, _ = mix.logits(*inputs)
    own = formula(*views, mix.target, OWN.to(views[0]))
    rows = [x * (mix.target != -100) for x in ((2 * views[0]).logsumexp(-1), own)]
    return mix.plain(*inputs)[0] + 0.5 * rows[0] - 2 * rows[1], rows


LOSSES = [RowLoss(scribble, weight=0.5), RowLoss(function, {"own": OWN}, -2)]


@on_backends
@pytest.mark.parametrize("mix", [mix for mix in MIXES if mix[0] == 2][::2], ids=str)
@pytest.mark.sampled("torch|dtype5")
def test_beside_views_and_teachers(backend, device, dtype, mix):
    mix = Mix(*mix, device, dtype)
    how = {"row_losses": LOSSES, "tile_rows": 4, "backend": backend}
    for reduction in ("sum", "none"):
        assert_within_budget(
            lambda *x, r=reduction: mix.ours(*x, reduction=r, **how).loss,
            lambda *x, r=reduction: reduced(plain(mix, *x)[0], mix.target, r),
            mix.inputs,
            dtype,
        )


def test_their_sums_with_weights_and_drop_worst():
    mix, weights = Mix(2, 1, 1, 2), torch.rand(2, 5, dtype=torch.float64)
    how = {"row_losses": LOSSES, "position_weight": weights, "drop_worst_ratio": 0.4}
    result = mix.ours(*mix.inputs, reduction="sum", **how)
    kept, (losses, rows) = result.weight_by_position() > 0, plain(mix, *mix.inputs)
    assert kept.sum() == result.kept < result.count
    torch.testing.assert_close(result.loss, (losses * weights)[kept].sum())
    torch.testing.assert_close(result.row_losses, torch.stack(rows)[:, kept].sum(-1))
    expected = (torch.stack(rows) * weights)[:, kept].sum(-1)
    torch.testing.assert_close(result.weighted().row_losses, expected)


def test_they_leave_out_the_padding_that_a_kl_visits():
    mix = Mix(2, 1, 0, 1)
    terms = Terms(kl_weight=1.7, kl_on_ignored=True)
    with_them, without = (
        value_and_gradients(
            lambda *x, own=own: mix.ours(*x, terms=terms, row_losses=own, reduction="sum").loss,
            mix.inputs,
        )
        for own in (LOSSES, [])
    )
    added = value_and_gradients(lambda *x: (plain(mix, *x)[0] - mix.plain(*x)[0]).sum(), mix.inputs)
    torch.testing.assert_close(list(with_them), [a + b for a, b in zip(without, added)])


@both_backends
@pytest.mark.parametrize("mix", MIXES[::2], ids=str)
def test_a_token_loss_takes_the_place_of_the_nll(mix, backend):
    mix = Mix(*mix, dtype=torch.float32)
    inputs = [x.float() for x in mix.inputs]

    def nll(rows):
        return F.cross_entropy(rows.logits, rows.target, reduction="none")

    found, expected = (
        value_and_gradients(
            lambda *x, own=own: mix.ours(*x, token_loss=own, backend=backend, tile_rows=4).loss,
            inputs,
        )
        for own in (nll, None)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [None, LOG_PROBS])
def test_drop_worst_ranks_by_the_token_loss(kind):
    (hidden, weight, _), target = problem()
    scores = F.linear(hidden, weight).log_softmax(-1)
    how = {"token_loss": lambda rows: rows.logits[:, 0], "drop_worst_ratio": 0.5}
    result = linear_objective([scores], kind, target, reduction="sum", **how)
    kept = best(scores[..., 0], target != -100, 0.5)
    torch.testing.assert_close(result.loss, scores[..., 0][kept].sum())


def test_several_teachers_stand_for_their_mean():
    mix = Mix(1, 1, 2, 1)
    mean = torch.stack(mix.logits(*mix.inputs)[1]).softmax(-1).mean(0)
    result = mix.ours(*mix.inputs, row_losses=[RowLoss(lambda rows: rows.teacher_logits[:, 3])])
    torch.testing.assert_close(result.row_losses[0], mean[..., 3].log()[mix.target != -100].sum())


def test_three_products_per_view_and_one_per_teacher():
    from torch.utils.flop_counter import FlopCounterMode

    a, b, weight = (torch.randn(n, 8, requires_grad=True) for n in (12, 12, 30))
    teacher, target = (torch.randn(12, 8), torch.randn(30, 8), None), torch.randint(30, (12,))
    how = {"terms": Terms(kl_weight=1, teacher_weight=0.5), "teachers": [teacher], "tile_rows": 4}
    with FlopCounterMode(display=False) as counter:
        losses = [RowLoss(scribble), RowLoss(lambda rows: rows.second_logits.sum(-1))]
        linear_objective([a, b], weight, target, row_losses=losses, **how).loss.backward()
    assert counter.get_total_flops() == 7 * 2 * 12 * 8 * 30


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (RowLoss(lambda rows: rows.teacher_logits), "no teacher; give register_term teacher=True"),
        (RowLoss(lambda rows: rows.target), "no target"),
        (RowLoss(scribble, torch.zeros(3)), r"must start with the target's, \(4,\), got \(3,\)"),
        (RowLoss(lambda rows: rows.inputs, torch.zeros(4, requires_grad=True)), "requires a grad"),
    ],
)
def test_what_the_rows_lack_is_named(loss, message):
    with pytest.raises(ValueError, match=message):
        linear_objective([torch.zeros(4, 5)], None, None, row_losses=[loss])

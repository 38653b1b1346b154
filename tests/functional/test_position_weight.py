from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext import functional as ours
from tests.support.references import (
    Operations,
    assert_within_budget,
    objective,
    on_backends,
    problem,
    reduced,
    token_losses,
)


@on_backends
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.sampled("torch|mean.*dtype5")
def test_it_multiplies_every_term(backend, device, dtype, reduction):
    inputs, target = problem(2, shape=(3, 4), device=device)
    # 300 times the usual gradient would overflow fp16 under the scale of an unweighted loss.
    weights = torch.tensor([[300.0], [0], [0.5]], device=device)
    teacher, terms = torch.randn(3, 4, 37).to(device, dtype), {"kl_weight": 1.5}

    def fused(a, b, weight, bias):
        return ours.linear_objective(
            [a, b],
            weight,
            target,
            bias=bias,
            terms=ours.Terms(scored_views=2, teacher_weight=0.3, **terms),
            teachers=[(teacher, None, None)],
            position_weight=weights,
            reduction=reduction,
            tile_rows=4,
            backend=backend,
        ).loss

    def plain(a, b, weight, bias):
        views, own = (
            [F.linear(x, weight, bias) for x in (a, b)],
            partial(token_losses, target=target),
        )
        loss = objective(views, [teacher.to(a.dtype)], own, scored=2, alpha=0.3, **terms)[0]
        return reduced(loss * weights * (target != -100), target, reduction)

    assert_within_budget(fused, plain, inputs, dtype)


CALLS = {
    "logits": lambda h, w, y, **how: ours.cross_entropy(h @ w.T, y, **how),
    "cross-entropy": ours.linear_cross_entropy,
    "log-probs": lambda h, w, y, **how: ours.linear_cross_entropy(
        (h @ w.T).log_softmax(-1), ours.LOG_PROBS, y, **how
    ),
    "two views": lambda h, *rest, **how: ours.linear_two_view_loss(
        h, h / 2, *rest, kl_weight=2.0, **how
    ),
    "teacher": lambda h, w, y, **how: ours.linear_distillation_loss(
        h, w, h.detach() / 2, w.detach(), y, **how
    ),
    "own": partial(ours.linear_loss, lambda logits, _: logits.square().mean(1)),
    "drop-worst": lambda h, *rest, **how: ours.linear_objective(
        [h], *rest, drop_worst_ratio=0.3, **how
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_loss_takes_it_and_the_other_results_stay(name):
    ((hidden, weight, _), target), weights = problem(), torch.rand(3, 7, dtype=torch.float64)
    weighted = partial(CALLS[name], position_weight=weights, reduction="sum", tile_rows=4)
    assert_within_budget(
        lambda *x: weighted(*x, target).loss,
        lambda *x: (CALLS[name](*x, target, reduction="none").loss * weights).sum(),
        [hidden, weight],
        torch.float64,
    )
    results = (call(hidden, weight, target) for call in (weighted, CALLS[name]))
    others = ("nll", "correct", "count", "kl", "teacher_kl", "row_losses", "kept")
    torch.testing.assert_close(*({key: getattr(x, key, 0) for key in others} for x in results))


def test_it_costs_no_product():
    (hidden, weight, _), target = problem()
    how = {"position_weight": torch.rand(3, 1), "tile_rows": 4}
    with Operations() as seen:
        loss = ours.linear_cross_entropy(
            hidden.requires_grad_(), weight.requires_grad_(), target, **how
        )
        loss.loss.backward()
    assert seen.multiply_adds == 3 * (target != -100).sum() * weight.numel()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.ones(3), r"must have shape \(3, 3\), or 1 in place of a size, got \(3,\)"),
        (torch.ones(3, 3, requires_grad=True), "gets no gradient"),
    ],
)
def test_an_ambiguous_or_learned_weight_is_refused(weights, message):
    (hidden, weight, _), target = problem(shape=(3, 3))
    with pytest.raises(ValueError, match=message):
        ours.linear_cross_entropy(hidden, weight, target, position_weight=weights)

"""`linear_loss`, and the weights that stand for a head which is not fused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.contenders import Problem, step_of
from benchmarks.counter import count
from fairseq_ext.functional import (
    LOG_PROBS,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_loss,
    linear_two_view_loss,
)
from tests.support.references import (
    ALLOWANCE,
    Operations,
    assert_within_budget,
    kl,
    on_devices,
    problem,
    reduced,
    symmetric,
    value_and_gradients,
    widened,
)

cross_entropy = partial(F.cross_entropy, reduction="none")


def capped_brier(logits, target):
    """Works in place, and depends on the number of classes."""
    wanted = F.one_hot(target, logits.shape[-1])
    return (logits.div_(3).tanh().softmax(-1) - wanted).square().mean(-1) * 500


@on_devices
@pytest.mark.parametrize("dtype", ALLOWANCE)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tile_rows", [None, 4])
def test_matches_the_function_on_whole_logits(device, dtype, reduction, tile_rows):
    inputs, target = problem(device=device)

    def plain(*inputs):
        losses = capped_brier(widened(F.linear(*inputs)).clone(), target.clamp(min=0))
        return reduced(losses * (target != -100), target, reduction)

    def ours(hidden, weight, bias):
        how = {"bias": bias, "reduction": reduction, "tile_rows": tile_rows}
        return linear_loss(capped_brier, hidden, weight, target, **how).loss

    assert_within_budget(ours, plain, inputs, dtype, scale=16)


def test_it_reports_what_the_built_in_loss_does_in_three_products_and_one_tile():
    (hidden, weight, _), target = problem(shape=(4096,), dim=4, vocab=1000)
    with Operations() as operations:
        ours = linear_loss(cross_entropy, hidden.requires_grad_(), weight.requires_grad_(), target)
        ours.loss.backward()
    torch.testing.assert_close(vars(ours), vars(linear_cross_entropy(hidden, weight, target)))
    assert operations.multiply_adds == 3 * ours.count * weight.numel()
    assert operations.largest <= 4096 * 1000 / 8

    def on_a_gpu():
        inputs = Problem(device="meta").inputs()
        return step_of(lambda *x: linear_loss(cross_entropy, *x).loss, inputs)

    assert count(on_a_gpu).host_waits == 1


def test_under_a_checkpoint_without_gradients_and_with_nothing_to_score():
    (hidden, weight, _), target = problem()

    def loss(hidden, weight, target=target):
        return linear_loss(cross_entropy, hidden, weight, target, tile_rows=4).loss

    expected = value_and_gradients(loss, [hidden, weight])
    checkpointed = partial(checkpoint, loss, use_reentrant=False)
    torch.testing.assert_close(value_and_gradients(checkpointed, [hidden, weight]), expected)
    with torch.inference_mode():
        assert loss(hidden, weight) == expected[0]
    nothing = value_and_gradients(partial(loss, target=target * 0 - 100), [hidden, weight])
    assert not any(x.any() for x in nothing)


TEMPERATURE = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (F.cross_entropy, r"one loss per position, of shape \(1,\), got \(\)"),
        (lambda z, y: cross_entropy(z / TEMPERATURE, y), "uses a tensor that requires a gradient"),
        (lambda z, y: cross_entropy(F.dropout(z), y), "draws random numbers"),
    ],
)
def test_what_tiles_would_get_wrong_is_refused(function, message):
    (hidden, weight, _), target = problem()
    with pytest.raises(ValueError, match=message):
        linear_loss(function, hidden, weight, target)


def hardest(nll, k):
    return nll * (nll >= nll.topk(k).values[-1])


COMPARING = {
    "50 hardest": lambda nll, _: hardest(nll, 50),
    "at most 500": lambda nll, _: hardest(nll, min(500, len(nll))),
    "if there are 50": lambda nll, _: hardest(nll, 50) if len(nll) > 50 else nll,
    "median": lambda nll, _: nll * (nll > nll.median()),
    "a little of the mean": lambda nll, _: nll + 0.001 * nll.mean(),
    "count": lambda nll, _: nll / len(nll),
    "place": lambda nll, _: nll * torch.arange(len(nll)),
    "neighbour": lambda nll, _: (nll - nll.roll(1)).abs(),
    "frequency": lambda nll, target: nll / target.bincount()[target],
}


@pytest.mark.parametrize("name", COMPARING)
def test_a_function_that_compares_rows_is_refused(name):
    (hidden, weight, _), target = problem(shape=(200,))
    with pytest.raises(ValueError, match=r'compares rows.*reduction="none"'):
        linear_loss(lambda z, y: COMPARING[name](cross_entropy(z, y), y), hidden, weight, target)


@pytest.mark.parametrize("shift", [1, -1, 3, 6])
@pytest.mark.parametrize("rows", [16, 200])
def test_a_function_that_compares_targets_is_refused_though_none_repeats(rows, shift):
    def repeated(logits, target):
        return cross_entropy(logits, target) * (1 + (target == target.roll(shift)))

    with pytest.raises(ValueError, match="compares rows"):
        linear_loss(lambda z, y: repeated(z, y), torch.randn(rows, 200), None, torch.arange(rows))


@pytest.mark.parametrize("classes", [7, 19, 20, 21])
def test_a_function_may_rank_as_many_classes_as_there_are_rows(classes):
    logits, calls, state = torch.randn(20, classes), [], torch.get_rng_state()

    def lead(logits, _):
        calls.append(len(logits))
        return logits.sort().values[:, -1] - logits.topk(2).values[:, 1]

    for _ in range(2):
        calls.clear()
        found = linear_loss(lead, logits, None, torch.zeros(20).long(), reduction="none").loss
    assert calls == [1, 20] and state.equal(torch.get_rng_state())
    torch.testing.assert_close(found, lead(logits, None))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_log_probs_are_scored_as_they_are(reduction):
    (a, b, _, _), target = problem(views=2, dim=37)
    how = {"label_smoothing": 0.1, "reduction": reduction}

    def hard(scores):
        at_target = scores.gather(-1, target.clamp(min=0)[..., None])[..., 0]
        return -0.9 * at_target - 0.1 * scores.mean(-1)

    pairs = [
        (lambda a, b: linear_cross_entropy(a, LOG_PROBS, target, **how), lambda a, b: hard(a)),
        (
            lambda a, b: linear_two_view_loss(
                a, b, LOG_PROBS, target, kl_weight=2, scored_views=2, **how
            ),
            lambda a, b: hard(a) + hard(b) + 2 * symmetric(a, b),
        ),
        (
            lambda a, b: linear_distillation_loss(a, LOG_PROBS, b, None, target, alpha=0.2, **how),
            lambda a, b: 0.8 * hard(a) + 0.2 * kl(b.detach(), a),
        ),
    ]
    for ours, plain in pairs:
        found, expected = (
            value_and_gradients(loss, [a, b])
            for loss in (
                lambda a, b, f=ours: f(a, b).loss + 0 * b.sum(),
                lambda a, b, f=plain: (
                    reduced(f(a, b) * (target != -100), target, reduction) + 0 * b.sum()
                ),
            )
        )
        torch.testing.assert_close(found, expected)
    nll = F.nll_loss(a.flatten(0, 1), target.flatten(), reduction="sum")
    torch.testing.assert_close(linear_cross_entropy(a, LOG_PROBS, target).nll, nll)
    torch.testing.assert_close(linear_loss(cross_entropy, a, LOG_PROBS, target).nll, nll)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 2}, r"alpha must be in \[0, 1\], got 2"),
        ({"temperature": 0}, "temperature must be finite and greater than 0"),
        ({"teacher_weight": torch.zeros(6, 4)}, r"logits have shape \(2, 5\) but .* \(2, 6\)"),
        ({"teacher_weight": torch.zeros(5, 3)}, r"in the teacher, weight must have shape \[V, 4\]"),
        ({"teacher_weight": None, "teacher_bias": torch.zeros(5)}, "bias needs a weight"),
    ],
)
def test_bad_input_to_distillation_is_named(change, message):
    student = {"hidden": torch.zeros(2, 3), "weight": torch.zeros(5, 3)}
    teacher = {"teacher_hidden": torch.zeros(2, 4), "teacher_weight": torch.zeros(5, 4)}
    with pytest.raises(ValueError, match=message):
        linear_distillation_loss(target=torch.tensor([0, 1]), **{**student, **teacher, **change})

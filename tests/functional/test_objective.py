"""Views, teachers and drop-worst together, against the plain formula."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.functional import LOG_PROBS, Terms, linear_objective
from tests.support.commands import execute
from tests.support.references import (
    DEVICES,
    DIVERGENCES,
    HAS_TRITON,
    Operations,
    assert_within_budget,
    best,
    objective,
    on_backends,
    problem,
    reduced,
    token_losses,
    value_and_gradients,
)

SMOOTHING = {"label_smoothing": 0.1, "smooth_over": "others", "z_loss": 0.01}
# Views, of which so many are scored; teachers; their temperature, and the divergence.
MIXES = [(1, 1, 2, 2.5), (1, 1, 1, 1), (2, 1, 1, 2.5), (2, 2, 1, 1), (2, 2, 3, 0.7), (2, 2, 0, 1)]
MIXES = [(*mix, "forward") for mix in MIXES]
MIXES += [(*mix, x) for mix in ((1, 1, 1, 1), (2, 2, 2, 2.5)) for x in ("reverse", "jsd")]
both_backends = pytest.mark.parametrize("backend", ["torch", *["triton"] * HAS_TRITON])


class Mix:
    def __init__(
        self,
        views,
        scored,
        teachers,
        temperature,
        divergence="forward",
        device="cpu",
        dtype=torch.float64,
    ):
        self.inputs, self.target = problem(views, shape=(2, 5), device=device)
        self.teachers = [
            [x.to(dtype) for x in problem(shape=(2, 5), dim=4 + n, device=device)[0]]
            for n in range(teachers)
        ]
        weights = {"kl_weight": 1.7 * (views - 1), "temperature": temperature}
        weights["divergence"] = divergence
        self.terms = Terms(scored_views=scored, teacher_weight=0.3 * bool(teachers), **weights)
        self.formula = partial(objective, scored=scored, alpha=0.3 * bool(teachers), **weights)

    def ours(self, *inputs, **options):
        *views, weight, bias = inputs
        how = {"terms": self.terms, "teachers": self.teachers, **SMOOTHING, **options}
        return linear_objective(views, weight, self.target, bias=bias, **how)

    def logits(self, *inputs):
        views = [F.linear(view, *inputs[-2:]) for view in inputs[:-2]]
        return views, [F.linear(*(x.to(inputs[0].dtype) for x in t)) for t in self.teachers]

    def plain(self, *inputs):
        likelihood = partial(token_losses, target=self.target, **SMOOTHING)
        return [x * (self.target != -100) for x in self.formula(*self.logits(*inputs), likelihood)]


@on_backends
@pytest.mark.parametrize("mix", MIXES, ids=str)
@pytest.mark.sampled("torch|dtype5")
def test_matches_the_formula(backend, device, dtype, mix):
    mix = Mix(*mix, device, dtype)
    for reduction in ("sum", "none"):
        assert_within_budget(
            lambda *x, r=reduction: mix.ours(*x, reduction=r, tile_rows=4, backend=backend).loss,
            lambda *x, r=reduction: reduced(mix.plain(*x)[0], mix.target, r),
            mix.inputs,
            dtype,
        )


@pytest.mark.parametrize("mix", MIXES, ids=str)
def test_drop_worst_ranks_by_the_first_view_and_drops_every_term(mix):
    mix = Mix(*mix)
    first = token_losses(mix.logits(*mix.inputs)[0][0], mix.target, **SMOOTHING)
    kept = best(first, mix.target != -100, 0.4)
    ours = partial(mix.ours, drop_worst_ratio=0.4, tile_rows=4)
    assert_within_budget(
        lambda *x: ours(*x).loss,
        lambda *x: mix.plain(*x)[0][kept].mean(),
        mix.inputs,
        torch.float64,
    )
    result, (_, between, taught) = ours(*mix.inputs), mix.plain(*mix.inputs)
    assert 0 < result.kept == kept.sum() < result.count
    expected = [float(x[kept].sum()) for x in (between, taught)]
    assert [result.kl.item(), result.teacher_kl.item()] == pytest.approx(expected)
    assert result.nll == mix.ours(*mix.inputs, tile_rows=4).nll


@both_backends
@pytest.mark.parametrize(("ratio", "divergence"), [(0, "forward"), (0.4, "forward"), (0, "jsd")])
def test_at_ignored_positions_only_the_views_kl_counts(backend, ratio, divergence):
    mix = Mix(2, 2, 2, 2.5, divergence, DEVICES[-1], torch.float32)
    live = mix.target != -100
    kept = best(token_losses(mix.logits(*mix.inputs)[0][0], mix.target, **SMOOTHING), live, ratio)
    terms = Terms(**{**vars(mix.terms), "kl_on_ignored": True})
    how = {"terms": terms, "drop_worst_ratio": ratio, "backend": backend, "reduction": "none"}

    def plain(*inputs):
        between = objective(mix.logits(*inputs)[0], [], None, scored=0)[1]
        return mix.plain(*inputs)[0] * kept + 1.7 * between * ~live

    assert_within_budget(lambda *x: mix.ours(*x, **how).loss, plain, mix.inputs, torch.float32)


@pytest.mark.parametrize("mix", MIXES, ids=str)
@pytest.mark.parametrize("ratio", [0, 0.4])
def test_log_probabilities_are_scored_as_they_are(mix, ratio):
    mix = Mix(*mix)
    (views, teachers), live = mix.logits(*mix.inputs), mix.target != -100

    def likelihood(view):
        at_target = view.gather(-1, mix.target.clamp(min=0)[..., None])[..., 0]
        return -0.9 * at_target - 0.1 * view.mean(-1)

    kept = best(likelihood(views[0]), live, ratio)
    how = {"terms": mix.terms, "teachers": mix.teachers, "drop_worst_ratio": ratio}
    assert_within_budget(
        lambda *x: linear_objective(x, LOG_PROBS, mix.target, label_smoothing=0.1, **how).loss,
        lambda *x: mix.formula(x, teachers, likelihood)[0][kept].mean(),
        views,
        torch.float64,
    )


@both_backends
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_with_no_target_the_divergences_remain_even_at_masked_classes(backend, divergence):
    mix = Mix(2, 2, 2, 2.5, divergence, DEVICES[-1], torch.float32)
    views, teachers = mix.logits(*mix.inputs)
    masked = partial(F.pad, pad=(1, 0), value=-math.inf)
    how = {"terms": mix.terms, "backend": backend, "reduction": "none", "z_loss": 0.1}
    how["teachers"] = [(masked(logits.float()), None, None) for logits in teachers]
    assert_within_budget(
        lambda *x: linear_objective(list(map(masked, x)), None, None, **how).loss,
        lambda *x: mix.formula(x, [t.to(x[0].dtype) for t in teachers], lambda _: 0)[0],
        views,
        torch.float32,
    )


@both_backends
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_teachers_whose_probabilities_underflow_and_one_that_is_nan(backend, divergence):
    mix = Mix(1, 1, 2, 1, divergence, DEVICES[-1], torch.float32)
    views, teachers = mix.logits(*mix.inputs)
    teachers = [x.float() * 100 for x in teachers]
    how = {"terms": mix.terms, "backend": backend, "reduction": "none"}
    how["teachers"] = [(logits, None, None) for logits in teachers]
    assert_within_budget(
        lambda *x: linear_objective(x, None, None, **how).loss,
        lambda *x: mix.formula(x, [t.to(x[0].dtype) for t in teachers], lambda _: 0)[0],
        views,
        torch.float32,
    )
    teachers[1][0, 1, 5] = math.nan
    loss = linear_objective([views[0].float()], None, None, **how).loss
    assert loss.isnan().nonzero().tolist() == [[0, 1]]


def test_gradcheck():
    mix = Mix(2, 2, 2, 2.5)
    leaves = [x.requires_grad_() for x in mix.inputs]
    assert torch.autograd.gradcheck(lambda *x: mix.ours(*x).loss, leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("tile_rows", [None, 3])
def test_two_views_and_a_teacher_take_seven_products_and_one_host_wait(dtype, tile_rows):
    mix = Mix(2, 2, 1, 2.5)
    mix.teachers = [[x.to(dtype) for x in problem(shape=(2, 5))[0]]]
    with Operations() as operations:
        value_and_gradients(lambda *x: mix.ours(*x, tile_rows=tile_rows).loss, mix.inputs, dtype)
    assert operations.multiply_adds == 7 * (mix.target != -100).sum() * mix.inputs[2].numel()
    assert operations.host_reads == 1


def test_a_view_that_needs_no_gradient_gets_no_product():
    mix = Mix(2, 2, 1, 2.5)
    a, *rest = mix.inputs
    alone = value_and_gradients(lambda *x: mix.ours(a, *x).loss, rest)
    together = value_and_gradients(lambda *x: mix.ours(*x).loss, mix.inputs)
    torch.testing.assert_close(alone[1:], together[2:])


@pytest.mark.parametrize(
    ("views", "options", "message"),
    [
        (3, {}, "one or two tensors, got 3"),
        (1, {"terms": Terms(kl_weight=1)}, "needs two views, got one"),
        (1, {"terms": Terms(teacher_weight=0.5)}, "there are no teachers"),
        (1, {"teachers": [(torch.zeros(2, 4), None, None)]}, r"but the teacher's \(2, 4\)"),
        (2, {"terms": Terms(scored_views=0), "drop_worst_ratio": 0.1}, "needs a scored target"),
        (1, {"drop_worst_ratio": 1}, r"drop_worst_ratio must be in \[0, 1\), got 1"),
    ],
)
def test_bad_arguments_are_named(views, options, message):
    with pytest.raises(ValueError, match=message):
        linear_objective([torch.zeros(2, 3)] * views, None, torch.tensor([0, 1]), **options)


def test_a_program_that_never_compiles_imports_no_compiler():
    code = (
        "import sys, torch, fairseq_ext.functional as f; x = torch.ones(2, 3, requires_grad=True);"
        "f.linear_cross_entropy(x, x, torch.arange(2)).loss.backward();"
        "print('torch._dynamo' in sys.modules)"
    )
    assert execute(f'python -c "{code}"').stdout.strip() == "False"

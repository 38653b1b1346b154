"""Deferred logits against plain ones: the same values and gradients, whatever is done to them."""

import copy
import faulthandler
import pickle
import random
import sys
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fairseq_ext.functional import deferred_linear, deferring
from fairseq_ext.functional._engine import backends, tiles
from fairseq_ext.functional._triton import launchers
from tests.support.references import INTERPRETED, Operations

B, T, D, V = 3, 4, 5, 23
INF, ORDER = float("inf"), torch.arange(V).flip(0)


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_TILE", (1, 5, 5))


@contextmanager
def time_limit(seconds=60):
    """A deadlock inside torch hears no signal, so it ends the process."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def inputs(dtype=torch.float64, sizes=(B, T, D, V)):
    (b, t, d, v), generator = sizes, torch.Generator().manual_seed(0)
    drawn = (torch.randn(x, generator=generator) for x in ((b, t, d), (v, d), (v,), ()))
    return [x.to(dtype).requires_grad_() for x in drawn]


def is_built(x):
    return type(x) is torch.Tensor or not x._memory.tape.steps


def classes(x, count=None):
    shape = x.shape[:-1] + ((count,) if count else ())
    return (torch.arange(shape.numel()) * 7 % (x.shape[-1] - 3)).view(shape)


def rows(x):
    return x.reshape(-1, x.shape[-1])


def some(x):
    return classes(x) % 3 != 1


def assign(x, key, value):
    x[key] = value
    return x


def unseen(change):
    def apply(x, *_):
        with torch.no_grad():
            change(x)
        return x

    return apply


def hooked(x, *_):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient if gradient is None else gradient.tanh())
    return x


def set_data(x, *_):
    x.data = x.data.clamp(-1, 1)
    return x


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Halving(torch.autograd.Function):
    """In place, as some compiled losses work."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def write_unknown_to_torch(x, *_):
    torch.from_dlpack(x.detach()).mul_(0.5)
    return x


def lend_to_a_buffer(x, *_):
    buffer = torch.empty(0, dtype=x.dtype)
    buffer.data = x.detach()
    buffer.neg_()
    return x


def ctc(x, reduction, flat):
    frames = rows(x)[:, None].expand(-1, 2, -1).log_softmax(-1)
    labels, lengths = torch.tensor([[4, 4], [2, 9]]), [len(frames), max(1, len(frames) - 1)]
    labels = labels.flatten()[:3] if flat else labels
    return F.ctc_loss(frames, labels, lengths, [2, 1], 1, reduction, zero_infinity=True)


# Each takes logits, a bias and a factor.
KEEPING = {
    "view": lambda x, *_: rows(x),
    "transpose": lambda x, *_: x.transpose(0, -2),
    "contiguous": lambda x, *_: x.transpose(0, -2).contiguous(),
    "unsqueeze": lambda x, *_: x.unsqueeze(0),
    "unsqueeze in place": lambda x, *_: x.clone().unsqueeze_(0),
    "expand": lambda x, *_: x[None].expand(2, *x.shape),
    "slice": lambda x, *_: x[..., -2:, :],
    "split": lambda x, *_: x.chunk(2)[-1],
    "mask": lambda x, *_: x[some(x)],
    "index": lambda x, *_: x[torch.tensor([0, -1, 0])],
    "index_select": lambda x, *_: x.index_select(-2, torch.tensor([0, 0])),
    "cat": lambda x, *_: torch.cat([x, x[:1]]),
    "stack": lambda x, *_: torch.stack([x, x]),
    "clone": lambda x, *_: x.clone(),
    "detach": lambda x, *_: x.detach(),
    "data": lambda x, *_: x.data,
    "log_softmax": lambda x, *_: F.log_softmax(x, dim=-1),
    "log-probabilities times 1": lambda x, *_: F.log_softmax(x, dim=-1) * 1,
}
CHANGING = {
    "bias": lambda x, bias, _: bias + x,
    "bias in place": lambda x, bias, _: x.sub_(bias, alpha=2),
    "temperature": lambda x, *_: x / 3,
    "learned factor": lambda x, _, factor: factor * x,
    "factor in place": lambda x, *_: x.mul_(0.5),
    "one class": lambda x, *_: assign(x, (..., -1), -4.0),
    "some classes": lambda x, *_: assign(x, (..., [-2, -1]), 3),
    "mask of classes": lambda x, *_: x.masked_fill((torch.arange(V) > 20).expand_as(x), -9),
    "index_fill": lambda x, *_: x.index_fill(-1, torch.tensor([V - 1]), -2),
}
EXPRESSIONS = {
    "cap": lambda x, *_: (x / 3).tanh() * 3,
    "cap in place": lambda x, *_: x.tanh_(),
    "softmax": lambda x, *_: x.softmax(-1),
    "cold softmax": lambda x, *_: F.softmax(x / 2, dim=-1),
    "focal": lambda x, *_: (1 - x.softmax(-1)) ** 2 * x.log_softmax(-1),
    "factor per row": lambda x, *_: x * (classes(x, 1) % 3 + 1),
    "learned per class": lambda x, bias, factor: (x * bias).sigmoid() + factor,
    "plain": lambda x, bias, _: bias.sin().expand(x.shape).contiguous() - x,
    "per first row": lambda x, *_: x + classes(x[:1], 1) / V,
    "two logits": lambda x, *_: x + x,
    "two in place": lambda x, *_: x.clone().sub_(x.detach().cos()),
    "other rows": lambda x, *_: x - x[:1] / 2,
    "less its own": lambda x, *_: x - x.logsumexp(-1, keepdim=True),
    "mask of rows": lambda x, *_: x.clone().masked_fill_(~some(x)[..., None], 0.0),
    "rows set": lambda x, *_: assign(x.clone(), some(x), 0.5),
    "where": lambda x, *_: torch.where(torch.arange(V) % 2 == 0, x, -x.abs()),
    "kl_div": lambda x, *_: F.kl_div(x.log_softmax(-1), (-x).softmax(-1), reduction="none"),
    "order of classes": lambda x, *_: x[..., torch.arange(V).roll(2)].index_select(-1, ORDER),
    "scatter": lambda x, *_: x.scatter(-1, classes(x, 1), 0.5),
    "scatter_add": lambda x, _, y: x.scatter_add(-1, classes(x, 2), y * classes(x, 2).to(y) / V),
}
BUILDING = {
    "random": lambda x, *_: (
        x.clone().bernoulli_(0.5, generator=torch.Generator().manual_seed(0)) + x
    ),
    "sums along the classes": lambda x, *_: x.cumsum(-1) / V,
    "write to a view": lambda x, *_: (x[:1].mul_(2), x)[1],
    "write to a class": lambda x, *_: (x[..., 2].add_(1), x)[1],
    "write to rows": lambda x, *_: assign(x, some(x), 0.5),
    "unseen write": unseen(lambda x: x.mul_(2)),
    "write through data": lambda x, *_: (x.data.add_(torch.arange(V)), x)[1],
    "new data": set_data,
    "hook": hooked,
    "reversal": lambda x, *_: Reversal.apply(x),
    "new leaf": lambda x, *_: x.detach().requires_grad_(),
    "softmax over rows": lambda x, *_: x.log_softmax(0),
    "function in place": lambda x, *_: (Halving.apply(x), x)[1],
    "write unknown to torch": write_unknown_to_torch,
    "lent to a buffer": lend_to_a_buffer,
    "shared": lambda x, *_: x.share_memory_(),
    "negated view": lambda x, *_: torch._neg_view(x),
    "view of another dtype": lambda x, *_: (x.detach().view(torch.int8).zero_(), x)[1],
}
ANSWERED = {
    "gather": lambda x: x.gather(-1, classes(x, 2)),
    "gather by keyword": lambda x: torch.gather(x, dim=-1, index=classes(x, 1)),
    "gather, then write": lambda x: x.gather(-1, classes(x, 1)).masked_fill_(some(x)[..., None], 0),
    "sum": lambda x: x.sum(dim=-1, keepdim=True),
    "mean": lambda x: x.mean(-1) + x.mean() + x.sum(),
    "weighted sum": lambda x: x @ torch.arange(V).to(x) + x.matmul(x.new_ones(V, 1))[..., 0],
    "factories": lambda x: x.new_full((2,), 3) + torch.ones_like(x).sum() + x.new([1, 2]),
    "argmax": lambda x: x.argmax(-1),
    "max": lambda x: x.max(-1).values + x.max(dim=-1, keepdim=True)[1][..., 0],
    "cross_entropy": lambda x: F.cross_entropy(rows(x), classes(rows(x)), label_smoothing=0.2),
    "classes second": lambda x: F.cross_entropy(rows(x).T[None], classes(rows(x))[None]),
    "unreduced": lambda x: F.cross_entropy(
        rows(x), classes(rows(x)), ignore_index=7, reduction="none", label_smoothing=0.1
    ),
    "class weights": lambda x: F.cross_entropy(
        rows(x), classes(rows(x)), torch.arange(1, V + 1).to(x.dtype), ignore_index=7
    ),
    "nll_loss": lambda x: F.nll_loss(rows(x), classes(rows(x)), ignore_index=7, reduction="sum"),
    "ctc": lambda x: ctc(x, "mean", False) + ctc(x, "none", True),
}
REDUCTIONS = {
    "logsumexp": lambda x: x.logsumexp(-1) + torch.logsumexp(input=x, dim=(0, -1)).sum(),
    "entropy": lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(axis=-1, keepdims=True),
    "kl_div": lambda x: sum(
        F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction=how)
        for y, how in ((x.detach() / 2, "batchmean"), (x.cos(), "sum"))
    ),
    "distances": lambda x: F.mse_loss(x, x.sin()) + F.l1_loss(x.detach() + 1, x, reduction="mean"),
    "topk": lambda x: x.topk(2).values.sum(-1),
    "least": lambda x: x.min(-1).values + x.amin(-1) + x.argmin(-1) + x.detach().max(),
    "any": lambda x: (
        ((x > 1).any(-1) & ~(x > -1).all()) + (x < 0.1).sum(-1) + (x > 0).logsumexp(-1)
    ),
    "many classes": lambda x: x.gather(-1, classes(x, V)),
    "some classes": lambda x: x[..., 1:9:2].log_softmax(-1).sum(-1) + x[..., 3:].exp().mean() / 99,
    "take_along_dim": lambda x: x.take_along_dim(classes(x, 1), dim=-1),
    "one of each row": lambda x: rows(x)[torch.arange(len(rows(x))), classes(rows(x)) - 5],
    "soft targets": lambda x: F.cross_entropy(rows(x), torch.ones_like(rows(x)) / V),
}
OTHER_USES = {
    "softmax": lambda x: x.softmax(-1),
    "sum of rows": lambda x: x.sum(0),
    "checkpoint": lambda x: checkpoint(ANSWERED["gather"], x, use_reentrant=False),
    "complex": lambda x: (
        torch.view_as_complex(x.new_ones(2) * x[..., None]).abs()
        if x.dtype == torch.float64
        else x.abs()
    ),
    "vmap": lambda x: torch.vmap(lambda row: row.clone().mul_(2).sum())(x),
    "list": lambda x: torch.tensor(x.tolist()),
    "copies": lambda x: copy.deepcopy(x.detach()) + pickle.loads(pickle.dumps(x.detach())),
}


def outcome(linear, program, dtype=torch.float64, context=nullcontext):
    """The results and the gradients, and the logits."""
    hidden, weight, bias, factor = leaves = inputs(dtype)
    with context():
        logits = linear(hidden, weight, bias)
        results = program(logits, bias, factor)
        total = sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in results)
    learns = total.requires_grad
    gradients = torch.autograd.grad(total, leaves, allow_unused=True) if learns else [None] * 4
    zeros = (torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients))
    return [*(x.detach() for x in results), *zeros], logits


def plain_linear(*args):
    """No view, or a write to it would lose its hooks."""
    return F.linear(*args).clone()


def compare(program, **how):
    ours, logits = outcome(deferred_linear, program, **how)
    torch.testing.assert_close(ours, outcome(plain_linear, program, **how)[0], rtol=1e-9, atol=1e-9)
    return logits


@pytest.mark.parametrize("use", ANSWERED)
def test_what_is_known_builds_nothing(use):
    for name, change in (KEEPING | CHANGING).items():
        program = lambda *x, change=change: [ANSWERED[use](change(*x))]  # noqa: E731
        assert not is_built(compare(program)), name


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_row_expression_builds_nothing(expression):
    uses = (without(ANSWERED, "weighted sum", "ctc", "classes second") | REDUCTIONS).values()
    for arrange in ("clone", "transpose", "mask"):

        def program(x, *others, arrange=KEEPING[arrange]):
            x = EXPRESSIONS[expression](arrange(x).clone(), *others)
            return [use(x) for use in uses]

        assert not is_built(compare(program)), arrange


def random_program(
    seed,
    changes=(KEEPING, CHANGING, EXPRESSIONS, BUILDING),
    uses=(ANSWERED, REDUCTIONS, OTHER_USES),
):
    """It uses tensors before and after they, or the base of a view, are written to."""

    def program(logits, *others):
        generator, tensors, results = random.Random(seed), [logits], []
        for _ in range(generator.randint(3, 9)):
            (kind,) = generator.choices((*changes, *uses), (8, 4, 5, 1, 6, 3, 1))
            step = generator.choice(list(kind.values()))
            x = generator.choice(tensors[-3:] if generator.random() < 0.7 else tensors)
            (mode,) = generator.choices(
                (nullcontext, torch.no_grad, torch.inference_mode), (17, 1, 2)
            )
            with mode():
                result = step(x) if kind in uses else step(x, *others)
            # Outside inference mode, only a copy of its tensors can take part in a gradient.
            if kind in uses:
                results.append(result.clone())
            elif not result.is_inference() or generator.random() < 0.3:
                tensors.append(result)
        program.kept = [rows(x)[:1].detach().clone() for x in tensors]
        return [*results, *(ANSWERED["gather"](x) for x in tensors)]

    return program


def of_random_programs(seeds, make, check, dtype=torch.float64):
    """How many torch itself accepts, and how many of those stay deferred."""
    unbuilt = valid = 0
    for seed in seeds:
        ours, plain = make(seed), make(seed)
        with time_limit():
            try:
                expected = outcome(plain_linear, plain, dtype)[0]
            except RuntimeError:  # torch forbids some writes, and we may too
                with suppress(RuntimeError):
                    outcome(deferred_linear, ours, dtype)
                continue
            try:
                found, logits = outcome(deferred_linear, ours, dtype)
                valid, unbuilt = valid + 1, unbuilt + (not is_built(logits))
                del logits
                deferred_linear(*inputs()[:2])  # the next batch
                check([*found, *ours.kept], [*expected, *plain.kept], seed)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    return valid, unbuilt


@pytest.mark.parametrize("hundred", range(4))
def test_random_programs(hundred):
    def check(found, expected, _):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)

    # The last two use a stale view in inference mode, and call a function in place there.
    seeds = [*range(100 * hundred, 100 * hundred + 100), 785, 489]
    valid, unbuilt = of_random_programs(seeds, random_program, check)
    assert 15 < unbuilt < valid - 15


def without(steps, *names):
    return {name: step for name, step in steps.items() if name not in names}


def in_half_precision(seed):
    """Without the choices that rounding decides, and what the CPU has in fp32 alone."""
    widening = {"float": lambda x, *_: x.float(), "cold": lambda x, *_: x.float() / 2}
    changes = (KEEPING | widening, CHANGING, EXPRESSIONS, BUILDING)
    reductions = without(REDUCTIONS, "topk", "least", "any")
    uses = (without(ANSWERED, "argmax", "max", "ctc"), reductions, without(OTHER_USES, "complex"))
    return random_program(seed, changes, uses)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_random_programs_in_half_precision(dtype):
    def check(found, expected, _):
        # Gradients that cancel are judged beside the others.
        scale = max(float(x.abs().max()) for x in expected if x.numel())
        for one, two in zip(found, expected, strict=True):
            atol = 8 * torch.finfo(dtype).eps * scale
            torch.testing.assert_close(one, two, rtol=0, atol=atol, equal_nan=True)

    valid, unbuilt = of_random_programs(range(80), in_half_precision, check, dtype)
    assert 10 < unbuilt < valid - 10


def smoothed(logits, *_):
    log_probs = F.log_softmax(logits, dim=-1, dtype=torch.float32)
    return [log_probs.gather(-1, classes(logits, 1)), log_probs.sum(-1) / V]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("use", ["smoothed", "cross_entropy", "unreduced", "max", "softmax"])
def test_half_precision(dtype, autocast, use):
    def program(logits, *_):
        # In a model's autocast, but used outside it too.
        with torch.autocast("cpu", enabled=False) if use == "softmax" else nullcontext():
            return smoothed(logits) if use == "smoothed" else [(ANSWERED | OTHER_USES)[use](logits)]

    how = (torch.float32, lambda: torch.autocast("cpu", dtype)) if autocast else (dtype,)
    (ours, logits), (plain, _) = (outcome(x, program, *how) for x in (deferred_linear, F.linear))
    assert not is_built(logits)
    for one, two in zip(ours, plain, strict=True):
        scale = 4 * torch.finfo(dtype).eps * float(two.abs().max())
        torch.testing.assert_close(one, two, rtol=0, atol=scale)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_confident_model_in_half_precision(dtype):
    hidden, weight, *_ = inputs(torch.float64, (40, 8, 64, 101))
    target = classes(torch.empty(40, 8, 101), 1)
    hidden = (weight[target[..., 0]] / 4 + hidden / 50).detach().to(dtype).requires_grad_()
    weight = weight.detach().to(dtype)
    exact = hidden.detach().double().requires_grad_()
    F.linear(exact, weight.double()).log_softmax(-1).gather(-1, target).sum().mul(1024).backward()
    picked = deferred_linear(hidden, weight).float().log_softmax(-1).gather(-1, target)
    picked.sum().mul(1024).backward()
    assert picked.max() <= 0 and picked.median() > -0.01
    assert (hidden.grad - exact.grad).norm() < 0.1 * exact.grad.norm()


def test_classes_that_are_ruled_out():
    def program(logits, *_):
        logits[..., -2:] = -INF
        return [ANSWERED[use](logits.log_softmax(-1)) for use in ("gather", "nll_loss", "max")]

    assert not is_built(compare(program))


def test_a_mask_that_fp16_cannot_hold():
    def program(logits, *_):
        return smoothed(logits.float().masked_fill(torch.arange(V) == V - 1, -1e9))

    ours, plain = (outcome(x, program, torch.float16)[0][:2] for x in (deferred_linear, F.linear))
    torch.testing.assert_close(ours, plain, rtol=2e-3, atol=1e-2)


@pytest.mark.skipif(not INTERPRETED, reason="it needs Triton's interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_through_the_kernels(monkeypatch, dtype):
    plain, launches, launch = outcome(F.linear, smoothed, dtype)[0], [], launchers._launch
    monkeypatch.setattr(backends, "_KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(
        launchers, "_launch", lambda *x, **how: launches.append(x[0]) or launch(*x, **how)
    )
    tolerance = 100 * torch.finfo(dtype).eps if dtype == torch.float32 else 2e-2
    ours = outcome(deferred_linear, smoothed, dtype)[0]
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance)
    assert launches[-3:] == ["write_gradient"] * 3


@pytest.mark.parametrize("use", ["gather", "cross_entropy", "ctc"])
@pytest.mark.parametrize("watch", ["hook", "grad", "retain_grad", "second derivative"])
def test_the_logits_own_gradient_after_a_use_has_gone_round_them(use, watch):
    if (use, watch) == ("ctc", "second derivative"):
        use = "max"  # torch has none for CTC

    def run(linear):
        hidden, weight, bias, _ = inputs()
        logits = linear(hidden, weight, bias)
        loss, seen = ANSWERED[use](logits.log_softmax(-1)).sum(), []
        if watch == "hook":
            hooked(logits)
        elif watch == "grad":
            seen += torch.autograd.grad(loss, logits, retain_graph=True)
        elif watch == "retain_grad":
            logits.retain_grad()
        else:
            loss = torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()
        loss.backward()
        return hidden.grad, weight.grad, seen, logits.grad if watch == "retain_grad" else None

    torch.testing.assert_close(run(deferred_linear), run(F.linear))


def test_the_inputs_may_change_afterwards():
    hidden, weight, bias, _ = inputs()
    expected, logits = F.linear(hidden, weight, bias), deferred_linear(hidden, weight, bias)
    mask = some(logits)
    chosen, wanted = logits[mask], expected[mask]
    for x in (hidden, weight, bias, mask):
        x.data.zero_()
    torch.testing.assert_close(logits.logsumexp(-1), expected.logsumexp(-1))
    torch.testing.assert_close(chosen.exp(), wanted.exp())


def test_logits_that_outlive_an_update_keep_their_values():
    hidden, weight, *_ = inputs()
    expected = F.linear(hidden, weight).detach()
    with deferring(lambda shape: shape == (V, D)):
        logits, later = F.linear(hidden, weight), F.linear(hidden, weight)
    logits.logsumexp(-1).sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    assert not is_built(later) and (later.detach() == expected).all()
    with deferring(lambda shape: shape == (V, D)):
        logits = F.linear(hidden, weight)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="weight has changed since"):
        logits.argmax(-1)


def test_a_function_gets_logits_that_compiled_code_can_read():
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.from_dlpack(torch.to_dlpack(x)) * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    hidden, weight, *_ = inputs()
    with deferring(lambda shape: shape == (V, D)) as deferrals:
        doubled = Kernel.apply(hidden @ weight.T)
    torch.testing.assert_close(doubled, 2 * F.linear(hidden, weight))
    assert deferrals[0].built_by == "Kernel" and __file__ in dict(deferrals[0].stack)

    with pytest.raises(RuntimeError, match="as_subclass"), deferring(lambda x: x == (V, D)):
        torch.to_dlpack(logits := F.linear(hidden, weight))
    plain = logits.as_subclass(torch.Tensor)
    assert plain.requires_grad and torch.from_dlpack(torch.to_dlpack(plain)).equal(doubled / 2)


def test_two_passes_joined_stay_deferred():
    def run(linear):
        hidden, weight, bias, _ = leaves = inputs()
        logits = torch.cat([linear(x, weight, bias) for x in (hidden, hidden.flip(0) * 2)], 1)
        loss = sum(x.sum() for x in smoothed(logits))
        return (loss, *torch.autograd.grad(loss, leaves[:3])), logits

    (ours, logits), (plain, _) = run(deferred_linear), run(F.linear)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-5)
    assert not is_built(logits)


@pytest.mark.parametrize("differs", ["values", "gradient", "bias"])
def test_two_passes_whose_weight_differs_are_joined_as_they_are(differs):
    def run(linear):
        hidden, weight, bias, _ = leaves = inputs()
        first = linear(hidden, weight, bias)
        if differs != "gradient":
            (weight if differs == "values" else bias).data.mul_(-2)
        second = linear(hidden, weight.detach() if differs == "gradient" else weight, bias)
        loss = torch.cat([first, second]).logsumexp(-1).sum()
        return loss, torch.autograd.grad(loss, leaves[1:3])

    torch.testing.assert_close(run(deferred_linear), run(F.linear))


def test_inference_mode():
    with torch.inference_mode():
        logits = compare(lambda x, *_: [ANSWERED["max"](rows(x.transpose(0, 1)).log_softmax(-1))])
        assert not is_built(logits)
        compare(lambda x, *_: [x.float().softmax(-1)])


@pytest.mark.parametrize(
    ("program", "products"),
    [
        (lambda x: F.cross_entropy(rows(x), classes(rows(x))), 3),
        (
            lambda x: sum(y.sum() for y in smoothed(x)) + x.log_softmax(-1).argmax(-1).sum(),
            4 - 5 / 80,
        ),
        (lambda x: sum(y[:4].sum() for y in smoothed(x)), 2.5),
        (lambda x: sum(y.sum() for y in smoothed(x[torch.arange(8) % 2 == 0])), 2 - 5 / 80),
        (lambda x: sum(y.sum() for y in smoothed(x[4:])), 2 - 5 / 80),
        (lambda x: x.cumsum(0).sum(), 3),
        (lambda x: smoothed(x)[0].sum() + x.cumsum(0).sum(), 4),
    ],
    ids=[
        "a summed loss",
        "one normaliser",
        "no gradient",
        "masked",
        "sliced",
        "built",
        "built late",
    ],
)
def test_the_number_of_products(program, products):
    """The last tile, 5 of the 80 rows, is kept."""
    hidden, weight, *_ = inputs(torch.float32, (8, 10, 16, 1000))
    with Operations() as operations:
        program(deferred_linear(hidden, weight)).backward()
    assert operations.multiply_adds == products * 80 * 16 * 1000


def test_a_class_out_of_range_is_an_error():
    logits = deferred_linear(*inputs()[:2])
    for stray in (-1, V):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            logits.gather(-1, torch.full((B, T, 1), stray))

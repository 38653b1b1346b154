"""Row expressions on deferred logits: what they cost, what they hold, and their compiled form."""

import gc
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.functional import RowLoss, deferred_linear, deferring, linear_objective
from fairseq_ext.functional._deferred import tape
from fairseq_ext.functional._deferred.expressions import general_rule
from fairseq_ext.functional._engine import blocks, objective
from tests.functional.test_deferred import (
    REDUCTIONS,
    V,
    classes,
    compare,
    inputs,
    is_built,
    several_tiles,  # noqa: F401
    time_limit,
)
from tests.support.references import Operations

SIZES = (8, 10, 16, 1000)
UNIT = 80 * 16 * 1000


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(objective, "_CPU_BLOCK_ELEMENTS", 5 * V)


def kl(x, y):
    return F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="sum")


def nll(x):
    return -x.log_softmax(-1).gather(-1, classes(x, 1)).sum()


def focal(x):
    p = x.softmax(-1)
    return -((1 - p) ** 2 * p.log()).gather(-1, classes(x, 1)).sum()


def test_each_operator_that_torch_calls_pointwise():
    names = {x[6:] for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::")}
    forms = (x.partition(".") for x in sorted(names))
    operators = [getattr(getattr(torch.ops.aten, x), y or "default") for x, _, y in forms]
    hidden, weight = (x.detach() / 3 for x in inputs()[:2])
    tried = 0
    for operator in filter(general_rule, operators):
        needed = [x for x in operator._schema.arguments if not x.has_default_value()]

        def apply(x, operator=operator, needed=needed):
            args = (x * (n + 1) if str(y.type) == "Tensor" else 2 for n, y in enumerate(needed))
            return operator(*args).double().nan_to_num(7, 8, 9)

        try:
            expected = apply(F.linear(hidden, weight))
        except (RuntimeError, IndexError):
            continue
        logits = deferred_linear(hidden, weight)
        torch.testing.assert_close(apply(logits).sum(-1), expected.sum(-1), msg=str(operator))
        tried += not is_built(logits)
    assert tried > 250


TWO_HEADS = {
    "two views": (lambda a, b, _: nll(a) + kl(a, b) + kl(b, a), 6),
    "each teaches the other": (lambda a, b, _: kl(a, b.detach()) + kl(b, a.detach()), 6),
    "a temperature": (lambda a, _, teacher: nll(a) + kl(a / 2, teacher / 2), 4),
    "an adapter": (lambda a, b, _: nll(a + b), 6),
    "a cap": (lambda a, *_: nll(30 * torch.tanh(a / 30)), 3),
    "a logged entropy": (lambda a, *_: nll(a) + REDUCTIONS["entropy"](a.data).sum(), 3),
    "the top of a teacher": (
        lambda a, _, teacher: a.log_softmax(-1).gather(-1, teacher.topk(64).indices).sum(),
        4,
    ),
}


@pytest.mark.parametrize("name", TWO_HEADS)
def test_from_the_second_batch_on_each_head_is_projected_once(name):
    (loss, products), (hidden, weight, *_) = TWO_HEADS[name], inputs(sizes=SIZES)

    def run(linear):
        heads = [linear(hidden, weight), linear(hidden.flip(0), weight)]
        heads.append(linear(hidden.detach() * 2, weight.detach()))
        total = loss(*heads)
        return (total, *torch.autograd.grad(total, (hidden, weight))), heads

    first = run(deferred_linear)[0]
    with Operations() as operations:
        second, heads = run(deferred_linear)
    assert operations.multiply_adds == products * UNIT and not any(map(is_built, heads))
    torch.testing.assert_close([first, second], [run(F.linear)[0]] * 2, rtol=1e-9, atol=1e-9)


def test_a_gathered_expression_is_as_lean_as_cross_entropy():
    hidden, weight, *_ = inputs(sizes=SIZES)

    def cost(loss):
        with Operations() as operations:
            loss(deferred_linear(hidden, weight)).backward()
        return operations.multiply_adds, operations.largest

    lean = cost(nll)
    assert cost(focal) == lean and lean[1] < 80 * 1000
    # Nor does an expression in one batch cost the later ones their memory.
    assert cost(lambda x: kl(x, -x))[1] >= 80 * 1000
    assert [cost(nll) for _ in range(9)][-1] == lean


@pytest.mark.parametrize("scores", [lambda x: x, lambda x: x.log_softmax(-1), torch.sigmoid])
def test_a_rank_beside_an_expression_is_exact(scores):
    hidden, weight, *_ = inputs(torch.float32, SIZES)

    def ranks(logits):
        logits.exp().sum()
        x = scores(logits)
        least = x.topk(5).values[..., -1:]
        return (x > x.gather(-1, classes(x, 1))).sum(-1), (x >= least).sum(-1)

    torch.testing.assert_close(*(ranks(f(hidden, weight)) for f in (deferred_linear, F.linear)))


def test_two_models_that_teach_each_other_take_their_own_backward_passes():
    def run(linear):
        (hidden, weight, *_), (other, theirs, *_) = inputs(), inputs()
        a, b = linear(hidden, weight), linear(other.sin(), theirs)
        for loss in [nll(a) + kl(a, b.detach()), nll(b) + kl(b, a.detach())]:
            loss.backward()
        return hidden.grad, weight.grad, other.grad, theirs.grad

    torch.testing.assert_close(run(deferred_linear), run(F.linear))


def test_a_pass_for_one_head_leaves_nothing_in_the_other():
    def run(linear):
        (hidden, weight, *_), (other, theirs, *_) = inputs(), inputs()
        loss = kl(linear(hidden, weight), linear(other.sin(), theirs))
        first = torch.autograd.grad(loss, hidden, retain_graph=True)
        return first, torch.autograd.grad(loss, (hidden, other))

    torch.testing.assert_close(run(deferred_linear), run(F.linear))


def test_an_operand_may_change_afterwards():
    def program(x, bias, _):
        shares, learned = torch.ones(x.shape, dtype=x.dtype), bias * 2
        y = (x.exp() + learned) + shares
        shares.zero_(), learned.mul_(3)
        return [y.logsumexp(-1)]

    assert not is_built(compare(program))


def test_a_mask_that_fp16_cannot_hold_keeps_its_value():
    hidden, weight, *_ = inputs(torch.float16)
    logits = deferred_linear(hidden, weight).float().masked_fill(torch.arange(V) == 1, -1e9)
    logits.logsumexp(-1)
    assert (logits < -1e8).sum() == 12 and not is_built(logits)


def test_an_expression_that_grows_without_end_is_built():
    def program(x, *_):
        for _ in range(40):
            x = (x + x[[2, 0, 1]]) / 2
        return [x.sum(-1)]

    with time_limit():
        assert is_built(compare(program))


def test_a_graph_with_no_backward_pass_is_freed():
    hidden, weight, *_ = inputs()
    gc.collect()
    before = len(tape.unbuilt_tapes())
    x = deferred_linear(hidden, weight)
    y = (x - x.logsumexp(-1, keepdim=True)).exp()
    later = deferred_linear(hidden * y.sum(-1, keepdim=True), weight)
    kl(later, y)
    del x, y, later
    gc.collect()
    assert len(tape.unbuilt_tapes()) == before


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that have been compiled."""
    from torch._dynamo.utils import counters

    for name, value in {"_COMPILED_DEVICE": "cpu", "_compiled": {}, "_failed": set()}.items():
        monkeypatch.setattr(blocks, name, value)
    blocks._announce.cache_clear()
    before = counters["stats"]["unique_graphs"]
    return lambda: counters["stats"]["unique_graphs"] - before


def entropy_beside_a_target(rows):
    p = rows.logits.softmax(-1)
    return (p * p.log()).sum(-1) * rows.inputs + p.gather(-1, rows.target[:, None])[:, 0]


def with_a_term(hidden, weight, function=entropy_beside_a_target):
    target = classes(torch.empty(*hidden.shape[:-1], V))
    term = RowLoss(function, target / V, weight=1 / len(hidden))
    with deferring(lambda _: False):
        return linear_objective([hidden], weight, target, row_losses=[term]).loss


def with_an_expression(hidden, weight):
    x = deferred_linear(hidden, weight)
    return (x.softmax(-1) * x.log_softmax(-1) * (classes(x, 1) > 3) / len(x)).sum()


def of_batches(loss):
    results = []
    for sentences in (5, 2, 9):
        hidden, weight, *_ = inputs(torch.float32, (sentences, 4, 5, V))
        results.append([value := loss(hidden, weight), torch.autograd.grad(value, weight)])
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "graphs"), [(with_an_expression, 2), (with_a_term, 1)])
def test_it_is_compiled_once_for_all_batch_sizes(compiled, monkeypatch, caplog, loss, graphs):
    caplog.set_level(logging.INFO)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fairseq-ext could not")
        found = of_batches(loss)
    assert compiled() == graphs and caplog.text.count("compiling the loss") == 1
    monkeypatch.setattr(blocks, "_COMPILED_DEVICE", "cuda")
    torch.testing.assert_close(found, of_batches(loss), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_compiler_that_fails_leaves_eager_blocks_and_one_warning(compiled, monkeypatch, fault):
    def faulty(function, **_):
        if fault == "raises":
            raise OSError("no compiler")
        return lambda own, given, *others: function(own, [given[0] * 2, *given[1:]], *others)

    monkeypatch.setattr(torch, "compile", faulty)
    with pytest.warns(RuntimeWarning, match="could not compile") as caught:
        found = of_batches(with_an_expression), of_batches(with_a_term)
    assert len([x for x in caught if "could not compile" in str(x.message)]) == 1
    monkeypatch.setattr(blocks, "_COMPILED_DEVICE", "cuda")
    torch.testing.assert_close(found, (of_batches(with_an_expression), of_batches(with_a_term)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 100,
        lambda x: x + (torch.arange(V) > 1) * 1e4,
        lambda x: x.masked_fill(torch.arange(V) == 1, -1e9),
    ],
)
def test_what_follows_a_cast_to_fp32_is_not_rounded_to_the_heads_precision(dtype, change):
    hidden, weight = (x.detach().to(dtype) for x in inputs()[:2])
    target, losses = torch.arange(hidden.shape[:-1].numel()) % (V - 2) + 2, []
    for project in (F.linear, deferred_linear):
        logits = change(project(hidden.flatten(0, -2), weight).float())
        losses.append(F.cross_entropy(logits, target, label_smoothing=0.1))
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    assert not is_built(logits)


@pytest.mark.parametrize("learns", [True, False])
def test_a_head_whose_rows_are_compared_with_their_own_values_gathers_those_exactly(learns):
    hidden, weight = torch.randn(400, 64, requires_grad=learns), torch.randn(1000, 64) / 8
    best = F.linear(hidden, weight).argmax(-1, keepdim=True)
    for _ in range(2):
        log_p = deferred_linear(hidden, weight).log_softmax(-1)
        own, highest = log_p.gather(-1, best), log_p.max(-1, keepdim=True).values
        counts = int((log_p > own).sum()), int((log_p == highest).sum())
    assert counts == (0, 400) and not is_built(log_p)

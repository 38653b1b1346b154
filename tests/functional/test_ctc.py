import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from fairseq_ext.functional import LOG_PROBS, linear_ctc_loss
from fairseq_ext.functional._engine import backends, first_use
from tests.support.references import ALLOWANCE, INTERPRETED, Operations


def problem(frames, labels, classes=7, dim=5, dtype=torch.float64):
    hidden = torch.randn(len(frames), max(frames), dim, dtype=dtype, requires_grad=True)
    weight = torch.randn(classes, dim, dtype=dtype, requires_grad=True)
    bias = torch.randn(classes, dtype=dtype, requires_grad=True)
    width = max(map(len, labels))
    target = torch.tensor([[*row, *[-100] * (width - len(row))] for row in labels]).long()
    return (hidden, weight, bias), (target, frames, [len(row) for row in labels])


def torchs(tensors, batch, **options):
    log_probs = F.linear(*tensors).log_softmax(-1, dtype=torch.float64).transpose(0, 1)
    target, frames, sizes = batch
    return F.ctc_loss(log_probs, F.pad(target, (0, 1)).clamp(min=0), frames, sizes, **options)


def ours(tensors, batch, **options):
    hidden, weight, bias = tensors
    return linear_ctc_loss(hidden, weight, *batch, bias=bias, **options)


def assert_same(loss, expected, tensors, tolerance=1e-10):
    upstream = torch.rand_like(expected)
    results = [(x, *torch.autograd.grad(x, tensors, upstream)) for x in (loss, expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@st.composite
def batches(draw):
    blank = draw(st.integers(0, 6))
    # Three labels, so that repeats are common.
    label = st.sampled_from([(blank + step) % 7 for step in (1, 2, 6)])
    rows = st.tuples(st.integers(1, 9), st.lists(label, max_size=5))
    return (blank, *zip(*draw(st.lists(rows, min_size=1, max_size=4))))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@given(batches(), st.sampled_from([None, 1, 4]))
def test_it_is_torchs_loss(reduction, drawn, tile_rows):
    blank, frames, labels = drawn
    tensors, batch = problem(frames, labels)
    options = {"blank": blank, "reduction": reduction, "zero_infinity": True}
    result = ours(tensors, batch, tile_rows=tile_rows, **options)
    assert_same(result.loss, torchs(tensors, batch, **options), tensors)
    each = torchs(tensors, batch, blank=blank, reduction="none").detach()
    assert result.too_short.tolist() == each.isinf().tolist()
    torch.testing.assert_close(result.nll, each.nan_to_num(posinf=0))


EDGES = ([6, 3, 4, 2, 5], [[1, 1, 2, 1], [3, 3], [], [4, 4], [5, 6, 5, 6, 5]])


@pytest.mark.parametrize("kind", ["tiles", "logits", "log_probs"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_repeats_an_empty_target_an_impossible_one_and_weights(kind, reduction):
    (tensors, batch), weights = problem(*EDGES), torch.tensor([2.0, 0, 1, 3, 0.5])
    options = {"reduction": reduction, "zero_infinity": True, "utterance_weight": weights}
    if kind == "tiles":
        result = ours(tensors, batch, **options)
    elif kind == "logits":
        result = linear_ctc_loss(F.linear(*tensors), None, *batch, **options)
    else:
        result = linear_ctc_loss(F.linear(*tensors).log_softmax(-1), LOG_PROBS, *batch, **options)
    each = torchs(tensors, batch, reduction="none", zero_infinity=True) * weights
    reduced = {
        "none": each,
        "sum": each.sum(),
        "mean": (each / torch.tensor([4, 2, 1, 2, 5])).mean(),
    }
    assert_same(result.loss, reduced[reduction], tensors)
    assert result.too_short.tolist() == [False, False, False, True, False]


@pytest.mark.skipif(not INTERPRETED, reason="it needs Triton's interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("reduction", "tile_rows"), [("sum", None), ("sum", 7), ("none", 7)])
def test_the_kernels_give_what_torch_gives(dtype, reduction, tile_rows):
    tensors, batch = problem(*EDGES, classes=37, dtype=dtype)
    tensors[2].data[9] = -torch.inf
    options = {"reduction": reduction, "zero_infinity": True, "tile_rows": tile_rows, "blank": 8}
    losses = [ours(tensors, batch, backend=x, **options).loss for x in ("triton", "torch")]
    assert_same(*losses, tensors, 4 * ALLOWANCE[dtype][0])


@pytest.mark.skipif(not INTERPRETED, reason="it needs Triton's interpreter")
@pytest.mark.filterwarnings("error:fairseq-ext")
@pytest.mark.parametrize("training", [False, True])
def test_the_kernels_pass_their_check_in_validation_and_with_no_alignment(monkeypatch, training):
    monkeypatch.setattr(backends, "_KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(first_use, "_failed", set())
    with torch.set_grad_enabled(training):
        assert ours(*problem([2, 4], [[4, 4], [1]], dtype=torch.float32)).loss.isinf()
    assert first_use._passed


def test_an_impossible_alignment_is_infinite_unless_it_is_zeroed():
    tensors, batch = problem(*EDGES)
    loss = ours(tensors, batch, reduction="none").loss
    torch.testing.assert_close(loss, torchs(tensors, batch, reduction="none"))
    # As with torch's, so that the trainer does not take the step.
    assert loss[3].isinf() and torch.autograd.grad(loss.sum(), tensors[1])[0].isnan().any()


def test_a_label_that_is_masked_is_zeroed_too():
    tensors, batch = problem([5, 4], [[1, 2], [3]])
    tensors[2].data[3] = -torch.inf
    result = ours(tensors, batch, reduction="none", zero_infinity=True)
    assert result.loss[0] > 0 == result.loss[1] == result.nll[1]
    gradient = torch.autograd.grad(result.loss.sum(), tensors[0])[0]
    assert gradient[0].abs().min() > 0 and not gradient[1].any()


def test_padded_frames_and_masked_classes_are_not_read():
    tensors, batch = problem([5, 2], [[1, 2], [3]])
    tensors[2].data[5] = -1e4
    expected = torchs(tensors, batch)
    gradients = torch.autograd.grad(expected, tensors)
    tensors[0].data[1, 2:], tensors[2].data[5] = torch.nan, -torch.inf
    loss = ours(tensors, batch).loss
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, tensors)), (expected, *gradients))


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_nothing_to_score(shape):
    weight, none = torch.ones(3, 5, requires_grad=True), [0] * shape[0]
    loss = linear_ctc_loss(
        torch.ones(*shape, 5), weight, torch.ones(shape[0], 0).long(), none, none
    )
    assert loss.loss == 0 and not torch.autograd.grad(loss.loss, weight)[0].any()


@pytest.mark.parametrize("tile_rows", [None, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_confident_model_is_as_accurate_as_unfused(dtype, tile_rows):
    """Softmax and γ nearly cancel, and each alone would overflow at this loss scale."""
    labels, weight = torch.randint(1, 50, (3, 10)), torch.randn(50, 32)
    path = F.pad(labels[..., None], (0, 9)).flatten(1)
    exact = [(0.35 * weight[path] + 0.1 * torch.randn(3, 100, 32)), weight, torch.zeros(50)]
    batch = (labels, [100] * 3, [10] * 3)

    def results(compute, kind):
        tensors = [x.to(dtype).to(kind).requires_grad_() for x in exact]
        loss = compute(tensors)
        return [x.double() for x in (loss, *torch.autograd.grad(loss * 1024, tensors))]

    def unfused(tensors):
        log_probs = F.linear(*tensors).float().log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(log_probs, *batch, reduction="sum")

    truth = results(lambda x: torchs(x, batch, reduction="sum"), torch.float64)
    fused = results(lambda x: ours(x, batch, reduction="sum", tile_rows=tile_rows).loss, dtype)
    for place, (mine, naive, true) in enumerate(zip(fused, results(unfused, dtype), truth)):
        allowed = (naive - true).abs().max() + ALLOWANCE[dtype][place > 0] * true.abs().max()
        assert (mine - true).abs().max() <= allowed


def test_under_autocast_and_a_checkpoint():
    tensors, batch = problem(*EDGES, dtype=torch.float32)
    options = {"reduction": "sum", "zero_infinity": True}
    loss = checkpoint(lambda *x: ours(x, batch, **options).loss, *tensors, use_reentrant=False)
    assert_same(loss, torchs(tensors, batch, **options).float(), tensors, 1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        loss, expected = ours(tensors, batch, **options).loss, torchs(tensors, batch, **options)
    assert_same(loss, expected.float(), tensors, 0.05)


def test_no_tensor_has_frames_by_vocabulary_elements():
    tensors, batch = problem([100] * 4, [[1, 2, 3]] * 4, classes=304)
    with Operations() as seen:
        ours(tensors, batch, tile_rows=16).loss.backward()
    assert seen.largest == 16 * 304
    assert seen.multiply_adds == 3 * 400 * 304 * 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_lengths": [5, 9]}, r"input_lengths must be in \[0, 5\], got 9"),
        ({"target_lengths": [2]}, "target_lengths must hold 2 integers"),
        ({"target_lengths": [2, 2]}, "target -100 is out of range"),
        ({"target": torch.tensor([1, 2, 3])}, "both with the batch first"),
        ({"blank": 7}, r"blank must be in \[0, 6\]"),
        ({"utterance_weight": torch.ones(3)}, r"utterance_weight must have shape \(2,\)"),
    ],
)
def test_bad_arguments(change, message):
    (hidden, weight, _), batch = problem([5, 2], [[1, 2], [3]])
    arguments = dict(zip(("target", "input_lengths", "target_lengths"), batch)) | change
    with pytest.raises(ValueError, match=message):
        linear_ctc_loss(hidden, weight, **arguments)


def test_log_probabilities_that_are_changed_get_their_true_gradient():
    tensors, batch = problem([5, 3], [[1, 1, 2], [3]])
    log_probs, penalty = F.linear(*tensors).log_softmax(-1), torch.linspace(0, 2, 7).double()

    def loss(x):
        return linear_ctc_loss(x - penalty, LOG_PROBS, *batch, reduction="none").loss

    assert torch.autograd.gradcheck(loss, log_probs.detach().requires_grad_())


@pytest.mark.parametrize("tiled", [True, False])
def test_an_impossible_alignment_with_no_weight_adds_nothing(tiled):
    (tensors, batch), weights = problem(*EDGES), torch.tensor([2.0, 1, 1, 0, 0.5])
    head = tensors if tiled else (F.linear(*tensors), None, None)
    loss = ours(head, batch, reduction="sum", utterance_weight=weights).loss
    each = torchs(tensors, batch, reduction="none", zero_infinity=True)
    assert_same(loss, (each * weights).sum(), tensors)

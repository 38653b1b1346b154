"""The counts are deterministic, so their bounds are held here."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss

from benchmarks import contenders, counts
from benchmarks.contenders import SMOOTHING, Problem, step_of
from benchmarks.counter import count
from benchmarks.counts import LARGE, ODD, USUAL
from benchmarks.instructions import A100, H100, Loop, count_loop
from tests.support.commands import NO_CASE
from tests.support.references import INTERPRETED

cost_of = cache(counts.cost_of)
with_kernels = pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")


@pytest.mark.slow
@with_kernels
def test_stocks_code_on_deferred_logits():
    ours, stock = counts.deferred_cost(USUAL), cost_of("cross-entropy", USUAL, None)
    assert stock.modelled_seconds / ours.modelled_seconds >= 1.5
    assert stock.peak_bytes / ours.peak_bytes >= 4 and not ours.host_waits


def test_the_counter_on_a_step_that_can_be_counted_by_hand():
    def make_step():
        x = torch.empty(1000, 64, dtype=torch.half, device="meta")
        rows = torch.arange(1000).to("meta")

        def step():
            y = x @ x.T
            wide = y.softmax(-1, dtype=torch.float32).mul_(2)  # 2 + 4, then 4 + 4
            del y
            wide.clone()  # 4 + 4
            x[rows[rows < 10]]

        return step

    cost = count(make_step)
    assert (cost.multiply_adds, cost.launches, cost.host_waits) == (64e6, 7, 1)
    assert (round(cost.bytes / 1e6, 1), cost.peak_bytes) == (22, 8e6)


def test_the_stock_contender_is_fairseqs_function():
    def stock(hidden, weight, target):
        log_probs = F.log_softmax(F.linear(hidden, weight), -1, dtype=torch.float32)
        return label_smoothed_nll_loss(log_probs, target, SMOOTHING, contenders.PAD)[0]

    inputs = Problem(9, 8, 37).inputs()
    torch.testing.assert_close(contenders.stock_cross_entropy(*inputs), stock(*inputs))
    real = count(lambda: step_of(stock, USUAL.inputs()))
    ours = cost_of("cross-entropy", USUAL, None)
    assert ours.modelled_seconds <= real.modelled_seconds
    assert (ours.bytes, ours.peak_bytes) == pytest.approx((real.bytes, real.peak_bytes), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "problem", "backend", "products", "most_bytes", "speed", "memory"),
    [
        pytest.param("cross-entropy", USUAL, "triton", 3, 10, 1.855, 4, marks=with_kernels),
        pytest.param("cross-entropy", ODD, "triton", 3, 10, 1.8, 4, marks=with_kernels),
        pytest.param("cross-entropy", LARGE, "triton", 3, 10, 1.4, 6, marks=with_kernels),
        pytest.param("R3F", USUAL, "triton", 6, 24, 7, 4, marks=with_kernels),
        pytest.param("distillation", USUAL, "triton", 4, 16, 3, 4, marks=with_kernels),
        pytest.param("reverse KL", USUAL, "triton", 4, 16, 3, 4, marks=with_kernels),
        pytest.param("JSD", USUAL, "triton", 4, 16, 3, 4, marks=with_kernels),
        pytest.param("all terms", USUAL, "triton", 7, 28, 5, 4, marks=with_kernels),
        ("cross-entropy", USUAL, "torch", 3, 24, 1, 4),
        ("cross-entropy", ODD, "torch", 3, 24, 1, 4),
        ("cross-entropy", LARGE, "torch", 3, 24, 1, 6),
        ("R3F", USUAL, "torch", 6, 200, 1, 4),
        ("distillation", USUAL, "torch", 4, 120, 1, 3),
    ],
    ids=str,
)
@pytest.mark.sampled("torch|entropy-4096|R3F|all terms")
def test_the_cost_of_a_head(head, problem, backend, products, most_bytes, speed, memory):
    ours, unfused = cost_of(head, problem, backend), cost_of(head, problem, None)
    logits = problem.tokens * problem.vocab
    assert ours.multiply_adds == unfused.multiply_adds == products * logits * problem.dim
    assert 6 <= ours.bytes / logits <= most_bytes
    assert ours.host_waits == 1
    assert unfused.modelled_seconds / ours.modelled_seconds >= speed
    assert unfused.peak_bytes / ours.peak_bytes >= memory


@pytest.mark.slow
@with_kernels
@pytest.mark.sampled(NO_CASE)
def test_the_cost_of_ctc():
    stock, ours = counts.ctc_costs()
    assert stock.modelled_seconds / ours.modelled_seconds >= 1.5
    assert stock.peak_bytes / ours.peak_bytes >= 4


def test_instructions_are_counted_in_the_loop_that_reads_the_logits():
    code = [
        "LDG.E.128 R4, [R2]",
        "@P0 LDG.E.128 R4, [R2]",  # the loop starts here
        "MUFU.EX2 R4, R4",
        "FFMA R1, R4, R5, R1",
        "FADD R1, R1, R6",
        "FMNMX R3, R3, R4, !PT",
        "@!P1 BRA 0x10",
        "MUFU.LG2 R1, R1",
        "BRA 0x70",
    ]
    sass = "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate(code))
    loop = count_loop(sass, logits_per_load=2)
    assert loop == Loop(instructions=3, special=0.5, fp32=1, logic=0.5)
    assert loop.seconds(H100) == 0.5 / 16 / H100.clocks_per_second


@with_kernels
@pytest.mark.sampled("^$")  # it compiles every mix for two GPUs
def test_the_memory_limits_every_kernel():
    headroom = {
        (mix, launch.name): min(map(launch.headroom, (H100, A100)))
        for mix, launches in counts.mixes()
        for launch in launches
    }
    # It takes seven exponentials and logarithms for three logits.
    assert headroom.pop(("R-Drop, jsd at T 2", "measure_divergences")) >= 1.15
    assert min(headroom.values()) >= 1.2

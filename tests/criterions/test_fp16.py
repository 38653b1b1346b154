"""The trainer's own loss scaling, overflow skip and fp16 optimisers, on the CPU."""

from functools import cache

import pytest

from tests.support.commands import assert_ranks_agree, assert_same_weights, resumes_exactly, train
from tests.support.references import on_cpu_backends

STOCK = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"
OURS = {
    "smoothed": "--criterion fused_label_smoothed_cross_entropy --label-smoothing 0.1",
    "r3f": "--criterion label_smoothed_cross_entropy_r3f --eps 0.05",
    "rdrop": "--criterion fused_rdrop --rdrop-alpha 1",
    "distillation": "--criterion fused_distillation --teacher-path {teacher}",
}
# The first scales overflow, and the short window makes the scale rise again.
SCALING = (
    "--fp16-init-scale 16384 --fp16-scale-window 2 --max-update 10 --lr 0.02 --no-save "
    "--disable-validation"
)


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    @cache
    def run(flags, ranks):
        folder = tmp_path_factory.mktemp("stock")
        return train(data, folder, f"{STOCK} {SCALING} {flags}", user_dir=None, ranks=ranks)

    return run


def overflows(run):
    return run.log.count("gradient overflow detected")


@on_cpu_backends
@pytest.mark.parametrize(
    ("flags", "ranks"), [("--fp16", 1), ("--memory-efficient-fp16", 1), ("--fp16", 2)]
)
@pytest.mark.sampled("torch")
def test_the_drop_in_overflows_and_learns_as_stock_does(
    data, tmp_path, stock, flags, ranks, backend
):
    options = f"{OURS['smoothed']} {SCALING} {flags} --loss-backend {backend}"
    ours, theirs = train(data, tmp_path, options, ranks=ranks), stock(flags, ranks)
    assert overflows(ours) == overflows(theirs) > 1
    assert ours.column("loss_scale") == theirs.column("loss_scale")
    assert ours.column("loss") == pytest.approx(theirs.column("loss"), abs=0.01)
    assert ours.column("loss", "train")[-1] < ours.column("loss", "train")[0]
    assert_ranks_agree(ours)
    assert_same_weights(ours.weights, theirs.weights, tolerance=4e-3)


@pytest.mark.parametrize(
    ("criterion", "flags"),
    [
        ("smoothed", "--memory-efficient-fp16"),
        ("r3f", "--fp16"),
        ("r3f", "--memory-efficient-fp16 --ddp-backend legacy_ddp"),
        ("rdrop", "--fp16 --ddp-backend legacy_ddp"),
        ("distillation", "--fp16"),
    ],
)
@pytest.mark.sampled("smoothed|r3f---fp16|distillation")
def test_two_ranks_in_fp16_follow_one_process_in_fp32(data, teacher, tmp_path, criterion, flags):
    options = f"{OURS[criterion].format(teacher=teacher)} --max-update 6 --lr 0.02 --no-save"
    exact = train(data, tmp_path, f"{options} --update-freq 2")
    half = train(data, tmp_path, f"{options} {flags} --fp16-init-scale 4", ranks=2)
    assert_ranks_agree(half)
    for key in ("loss", "gnorm"):
        assert half.column(key) == pytest.approx(exact.column(key), rel=0.01)


@pytest.mark.parametrize("ranks", [1, 2])
@resumes_exactly
@pytest.mark.sampled("2]")
def test_r3f_skips_an_overflow_and_resumes_with_its_scale(data, tmp_path, ranks):
    options = f"{OURS['r3f']} --fp16 --fp16-init-scale 16384 --lr 0.02 --max-update"
    unbroken = train(data, tmp_path / "unbroken", f"{options} 6", ranks=ranks)
    assert overflows(unbroken) and unbroken.column("num_updates") == [1, 2, 3, 4, 5, 6]
    assert all(value.isfinite().all() for k, value in unbroken.weights.items() if "weight" in k)
    train(data, tmp_path, f"{options} 3", ranks=ranks)
    resumed = train(data, tmp_path, f"{options} 6", ranks=ranks)
    assert resumed.column("loss_scale") == unbroken.column("loss_scale")[3:]
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss")[3:], abs=0.01)

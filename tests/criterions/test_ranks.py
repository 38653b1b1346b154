"""Two ranks against one process. Five batches an epoch, so the second rank gets a dummy."""

from functools import cache

import pytest

from tests.support.commands import (
    NO_CASE,
    TORCHRUN,
    TRAINING,
    TRANSFORMER,
    USER_DIR,
    assert_ranks_agree,
    assert_same_weights,
    execute,
    train,
)

CRITERIONS = {
    "smoothed": "--criterion fused_label_smoothed_cross_entropy --label-smoothing 0.1",
    "r3f": "--criterion label_smoothed_cross_entropy_r3f --eps 0.05",
}
COMMON = "--report-accuracy --max-epoch 2 --no-save"


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    @cache
    def run(criterion, batches):
        flags = f"{CRITERIONS[criterion]} {COMMON} --update-freq {batches}"
        return train(data, tmp_path_factory.mktemp("alone"), flags)

    return run


def assert_same_run(ranks, single):
    assert_ranks_agree(ranks)
    assert_same_weights(ranks.weights, single.weights)
    for tag in ("train_inner", "valid"):
        for key in ("loss", "nll_loss", "accuracy", "symm_kl"):
            assert ranks.column(key, tag) == pytest.approx(single.column(key, tag), abs=1.1e-3)
    assert ranks.column("bsz") == single.column("bsz")


@pytest.mark.parametrize("criterion", CRITERIONS)
@pytest.mark.parametrize(
    "flags",
    [
        "--ddp-backend legacy_ddp",
        "--ddp-backend legacy_ddp --checkpoint-activations",
        "--ddp-backend pytorch_ddp",
        "--ddp-backend pytorch_ddp --find-unused-parameters",
        "--ddp-backend pytorch_ddp --checkpoint-activations",
    ],
)
@pytest.mark.sampled("r3f")
def test_two_ranks_equal_one_process(data, tmp_path, alone, criterion, flags):
    ranks = train(data, tmp_path, f"{CRITERIONS[criterion]} {COMMON} {flags}", ranks=2)
    assert_same_run(ranks, alone(criterion, 2))


@pytest.mark.fast
def test_a_dummy_batch_after_real_micro_batches(data, tmp_path, alone):
    ranks = train(data, tmp_path, f"{CRITERIONS['r3f']} {COMMON} --update-freq 3", ranks=2)
    assert_same_run(ranks, alone("r3f", 6))


def test_more_ranks_than_batches(data, tmp_path):
    flags = f"{CRITERIONS['smoothed']} {COMMON} --batch-size 40"
    assert_same_run(train(data, tmp_path, flags, ranks=3), train(data, tmp_path, flags))


@pytest.mark.sampled(NO_CASE)
def test_torchrun(data, tmp_path, alone):
    from examples.commands import read_records

    log = execute(
        f"{TORCHRUN} fairseq-train "
        f"{data} --user-dir {USER_DIR} {TRAINING} {TRANSFORMER} {CRITERIONS['r3f']} {COMMON}",
        cwd=tmp_path,
    ).stdout
    losses = [record["loss"] for record in read_records(log, "valid")]
    assert losses == pytest.approx(alone("r3f", 2).column("loss", "valid"), abs=1.1e-3)

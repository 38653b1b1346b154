"""Skipped batches, overflows and a resume, in each precision and under each --ddp-backend."""

from functools import partial

import pytest
import torch
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from fairseq_ext.compat import SWITCH
from tests.support import faults
from tests.support.commands import (
    ON_MAIN,
    assert_ranks_agree,
    assert_same_weights,
    resumes_exactly,
    train,
)

PRECISIONS = {
    "fp32": "",
    "fp16": "--fp16",
    "unflattened": "--fp16 --fp16-no-flatten-grads",
    "efficient": "--memory-efficient-fp16",
    "amp": "--amp",
}
# An epoch is seven batches, so every second update ends in a dummy batch on rank 1.
FLAGS = (
    "--criterion label_smoothed_cross_entropy_r3f --dropout 0.1 --optimizer adam --adam-eps 1e-2 "
    "--lr 0.005 --batch-size 6 --update-freq 2 --fp16-init-scale 8 --fp16-scale-window 3 "
    "--max-update 7 --save-interval-updates 1 --disable-validation"
)
# pytorch_ddp survives only before an update's last micro-batch, and fully_sharded never.
OUT_OF_MEMORY = {
    "legacy_ddp": [
        *((1, 0, call, "forward") for call in (0, 1)),
        (1, 2, 1, "forward"),
        (0, 4, 1, "backward"),
        (0, 6, 0, "backward"),
    ],
    "pytorch_ddp": [] if ON_MAIN else [(1, 2, 0, "forward"), (0, 4, 0, "backward")],
    "fully_sharded": [],
}
# The first is in an update in which the other rank runs out of memory.
OVERFLOWS = [(0, 2, 1, "overflow"), (1, 5, 0, "overflow")]


def fit(data, folder, precision, backend, faults_of=None, **how):
    plan = OUT_OF_MEMORY[faults_of or backend] + OVERFLOWS * (precision != "fp32")
    prelude = [faults.amp_on_cpu, partial(faults.misfortunes, plan)]
    prelude += [faults.stand_in_for_cuda] * (backend == "fully_sharded")
    flags = f"{FLAGS} {PRECISIONS[precision]} --ddp-backend {backend}"
    return train(data, folder, flags, prelude=prelude, ranks=2, **{"timeout": 100, **how})


@pytest.mark.parametrize("backend", OUT_OF_MEMORY)
@pytest.mark.parametrize("precision", PRECISIONS)
@resumes_exactly
@pytest.mark.sampled("fp16-legacy|amp-fully")
def test_all_ranks_end_where_an_unbroken_run_does(data, tmp_path, precision, backend):
    unbroken = fit(data, tmp_path / "unbroken", precision, backend)
    if backend == "fully_sharded":
        # Each rank has its own shard, so together they must be what ranks that agree arrive at.
        whole = fit(data, tmp_path / "whole", precision, "legacy_ddp", faults_of=backend)
        assert unbroken.column("loss_scale") == whole.column("loss_scale")
        weights = ({k: x.float() for k, x in run.weights.items()} for run in (unbroken, whole))
        assert_same_weights(*weights, tolerance=2e-5 if precision == "fp32" else 4e-3)
    else:
        assert_ranks_agree(unbroken)
    assert all(x.isfinite().all() for name, x in unbroken.weights.items() if "weight" in name)
    assert unbroken.log.count("overflow detected") == 2 * (precision != "fp32")
    for rank, outcome in enumerate(unbroken.outcomes):
        planned = sum(fault[0] == rank for fault in OUT_OF_MEMORY[backend])
        assert outcome.output.count("attempting to recover from OOM") == planned

    fit(data, tmp_path, precision, backend, kill_at=4, check=False)
    resumed = fit(data, tmp_path, precision, backend)
    if backend != "fully_sharded":
        assert_ranks_agree(resumed)
    assert resumed.column("num_updates") == [5, 6, 7]
    assert resumed.column("loss_scale") == unbroken.column("loss_scale")[4:]
    assert_same_weights(resumed.weights, unbroken.weights, tolerance=0)


def test_stocks_ranks_part_without_the_repair(data, tmp_path):
    flags = "--fp16 --fp16-init-scale 4 --ddp-backend legacy_ddp --max-update 2 --no-save"
    flags += " --update-freq 2 --batch-size 4"
    prelude = [partial(faults.misfortunes, [(1, 1, 1, "forward")])]
    again = partial(train, data, tmp_path, flags, user_dir=None, ranks=2, prelude=prelude)
    assert_ranks_agree(mended := again())
    assert [x.output.count("repair fp16-recovery") for x in mended.outcomes] == [0, 1]
    with pytest.raises(AssertionError, match=r"not (equal|close)"):
        assert_ranks_agree(again(env={SWITCH: "fp16-recovery"}))


@pytest.mark.parametrize(
    ("repair", "precision", "backend", "message"),
    [
        ("amp-recovery", "amp", "legacy_ddp", "_scale is None"),
        ("sharded-fp16", "efficient", "fully_sharded", "Expecting FP16 param type"),
    ],
)
def test_a_run_fails_without_its_repair(data, tmp_path, repair, precision, backend, message):
    failed = fit(data, tmp_path, precision, backend, env={SWITCH: repair}, check=False)
    assert message in failed.outcomes[1].output


def test_the_exact_weights_take_two_bytes_each_and_plain_fairseq_resumes(data, tmp_path):
    flags = "--fp16 --fp16-init-scale 4 --disable-validation --criterion"
    ours = train(data, tmp_path, f"{flags} fused_cross_entropy --max-update 2")
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    assert_same_weights(state["model"], {name: x.float() for name, x in ours.weights.items()}, 0)
    remainders = state["extra_state"]["fairseq_ext"]["progress"]["precision"]["remainders"]
    size = sum(x.nbytes for pair in remainders for x in pair)
    assert 0 < size < 2.1 * sum(x.numel() for x in state["model"].values())
    stock = train(data, tmp_path, f"{flags} cross_entropy --max-update 3", user_dir=None)
    assert stock.column("num_updates") == [3]


def test_a_weight_that_was_edited_in_a_checkpoint_stays_edited(data, tmp_path):
    flags = "--criterion fused_cross_entropy --fp16 --fp16-init-scale 4 --disable-validation"
    train(data, tmp_path, f"{flags} --max-update 1 --lr 1e-6")
    state = load_checkpoint_to_cpu(f"{tmp_path}/checkpoint_last.pt")
    # Most are too close to 0 to be stored as a distance from their halves.
    state["model"]["decoder.layers.0.final_layer_norm.bias"].fill_(0.5)
    torch.save(state, tmp_path / "checkpoint_last.pt")
    weights = train(data, tmp_path, f"{flags} --max-update 2 --lr 1e-6").weights
    assert (weights["decoder.layers.0.final_layer_norm.bias"] == 0.5).all()


def fail_on_a_dummy_in_validation():
    from fairseq.tasks import FairseqTask

    step, once = FairseqTask.valid_step, [faults.OUT_OF_MEMORY]

    def valid_step(task, sample, model, criterion):
        if criterion.step.is_dummy_batch and once:
            raise once.pop()
        return step(task, sample, model, criterion)

    FairseqTask.valid_step = valid_step


def test_a_dummy_batch_that_is_validated_again_adds_nothing(data, tmp_path):
    flags = "--criterion fused_cross_entropy --batch-size 5 --max-update 1 --no-save"
    faulty, plain = (
        train(data, tmp_path, flags, ranks=2, prelude=prelude)
        for prelude in ([fail_on_a_dummy_in_validation], [])
    )
    assert "retrying batch" in faulty.outcomes[1].output
    for key in ("loss", "bsz"):
        assert faulty.column(key, "valid") == plain.column(key, "valid")

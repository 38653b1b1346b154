"""Terms together in fairseq's own commands: on two ranks, in fp16, resumed, and under Hydra."""

from functools import cache

import pytest

from tests.criterions.test_ranks import assert_same_run
from tests.support.catalogue import SCRIPTED
from tests.support.commands import assert_same_weights, resumes_exactly, run

SMOOTHED = "fused_label_smoothed_cross_entropy"
TWO_VIEWS = "--eps 0.05 --rdrop-alpha 1 --drop-worst-ratio 0.2"
KEYS = ("symm_kl", "rdrop_kl_loss", "distill_kl", "loss_size", "loss_rare")


@pytest.fixture(scope="module")
def fit(job, teacher):
    def fit(folder, flags, **how):
        flags = (
            f"--arch self_regularised --loss-terms r3f,rdrop,distill,model {TWO_VIEWS} "
            f"--teacher-path {teacher}:{teacher} --loss-ramps size=4 --optimizer sgd {flags}"
        )
        return job(SMOOTHED, folder, flags, user_dir=SCRIPTED, **how)

    return fit


@pytest.fixture(scope="module")
def alone(fit, tmp_path_factory):
    return cache(lambda: fit(tmp_path_factory.mktemp("alone"), "--max-epoch 2 --update-freq 2"))


@pytest.mark.parametrize(
    "flags",
    [
        "--ddp-backend legacy_ddp",
        "--ddp-backend pytorch_ddp",
        "--ddp-backend pytorch_ddp --checkpoint-activations",
    ],
)
def test_two_ranks_equal_one_process(fit, alone, tmp_path, flags):
    ranks = fit(tmp_path, f"--max-epoch 2 --no-save {flags}", ranks=2)
    assert_same_run(ranks, alone())
    assert "is fused" in ranks.log and "logits path" not in ranks.log
    for key in KEYS:
        assert any(ranks.column(key))
        assert ranks.column(key) == pytest.approx(alone().column(key), abs=1.1e-3)
    assert [key in ranks.records("valid")[0] for key in KEYS[:4]] == [False, False, False, True]


def test_fp16_on_two_ranks_follows_fp32(fit, alone, tmp_path):
    half = fit(tmp_path, "--max-epoch 2 --no-save --fp16 --fp16-init-scale 4", ranks=2)
    for key in ("loss", "gnorm"):
        assert half.column(key) == pytest.approx(alone().column(key), rel=0.02)


@resumes_exactly
def test_a_killed_run_resumes(fit, tmp_path):
    flags = "--max-update 7 --save-interval-updates 2 --dropout 0.1 --disable-validation"
    fit(tmp_path, flags, kill_at=3, check=False)
    resumed = fit(tmp_path, flags)
    assert resumed.column("num_updates")[0] == 3
    assert_same_weights(resumed.weights, fit(tmp_path / "unbroken", flags).weights, tolerance=0)


@pytest.mark.sampled("ctc|sentence")
@pytest.mark.parametrize(
    "criterion",
    [
        f"{SMOOTHED}_with_ctc",
        f"{SMOOTHED}_with_alignment",
        "fused_masked_lm",
        "sentence_prediction_r3f",
    ],
)
def test_the_other_likelihoods_on_two_ranks(job, tmp_path, criterion):
    job(criterion, tmp_path, "--max-update 1 --disable-validation --seed 2")
    flags = (
        "--loss-terms r3f,rdrop,distill --eps 0.05 --rdrop-alpha 1 --max-update 3 "
        f"--teacher-path {tmp_path}/checkpoint_last.pt --no-save"
    )
    ranks = job(criterion, tmp_path / "student", flags, ranks=2)
    assert_same_run(ranks, job(criterion, tmp_path / "student", f"{flags} --update-freq 2"))
    assert all(ranks.column("distill_kl"))


def test_lists_in_hydra(data, teacher, tmp_path):
    sizes = " ".join(f"model.{side}_layers=1" for side in ("encoder", "decoder"))
    record = run(
        "hydra-train",
        f"--config-name {SMOOTHED} task.data={data} {sizes} "
        "optimization.max_update=1 checkpoint.no_save=true common.log_format=json "
        "common.log_interval=1 +criterion.loss_terms=[r3f,distill] +criterion.eps=1e-2 "
        f"+criterion.teacher_path=[{teacher},{teacher}]",
    ).records()[0]
    assert record["symm_kl"] > 0 and record["distill_kl"] > 0

"""fairscale's FSDP on two gloo ranks, with its CUDA streams stood in for."""

from functools import partial

import pytest
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from tests.support import faults
from tests.support.catalogue import JOBS, PRETRAINING, SCRIPTED
from tests.support.commands import assert_same_weights, resumes_exactly, train
from tests.support.models import MULTILINGUAL
from tests.trainer.test_faults import LEGACY, R3F, assert_all_stop, out_of_memory, use_logits

SHARDED = "--ddp-backend fully_sharded"
PER_LAYER = f"{SHARDED} --min-params-to-wrap 1"
FLAGS = "--optimizer adam --adam-eps 1e-2 --max-update 4"


def on_two(*more, **how):
    return {"ranks": 2, "prelude": [faults.stand_in_for_cuda, *more], "timeout": 100, **how}


def saved(folder):
    return load_checkpoint_to_cpu(str(folder / "checkpoint_last.pt"))["model"]


@pytest.mark.sampled("entropy_r3f|contrastive")
@pytest.mark.parametrize("criterion", JOBS)
def test_equals_plain_data_parallelism(job, tmp_path, criterion):
    whole = ("contrastive", "weighted_model_loss", *PRETRAINING)
    layered = criterion not in whole and "ctc" not in criterion
    # fairseq cannot load `w2v_path` into shards.
    flags = FLAGS + " --no-pretrained-weights" * (criterion == "fused_ctc")
    sharded = job(criterion, tmp_path, f"{flags} {PER_LAYER if layered else SHARDED}", **on_two())
    plain = job(criterion, tmp_path / "plain", f"{flags} --ddp-backend legacy_ddp", ranks=2)
    assert_same_weights(saved(tmp_path), saved(tmp_path / "plain"))
    for tag in ("train_inner", "valid"):
        assert sharded.column("loss", tag) == pytest.approx(plain.column("loss", tag), abs=1.1e-3)
    assert ("is fused" in sharded.log) == ("is fused" in plain.log)


@pytest.mark.parametrize(
    "flags", ["--update-freq 2 --checkpoint-activations", "--fp16 --fp16-init-scale 4"]
)
@resumes_exactly
@pytest.mark.sampled("fp16")
def test_resumes(job, tmp_path, flags):
    flags = f"{FLAGS} {PER_LAYER} {flags} --teacher-path {job._teacher}"
    job("fused_distillation", tmp_path / "whole", flags, **on_two())
    job("fused_distillation", tmp_path, f"{flags} --max-update 2", **on_two())
    job("fused_distillation", tmp_path, flags, **on_two())
    assert_same_weights(saved(tmp_path), saved(tmp_path / "whole"), tolerance=1e-6)


def test_terms_that_run_the_model_twice(job, tmp_path):
    flags = f"{FLAGS} --arch self_regularised --loss-terms r3f,distill,model --eps 0.05"
    job("fused_distillation", tmp_path, f"{flags} {PER_LAYER}", **on_two(user_dir=SCRIPTED))
    job("fused_distillation", tmp_path / "plain", f"{flags} {LEGACY}", ranks=2, user_dir=SCRIPTED)
    assert_same_weights(saved(tmp_path), saved(tmp_path / "plain"))


def test_shards_of_different_updates_are_refused(job, tmp_path):
    flags = f"{FLAGS} {SHARDED} --use-sharded-state --save-interval-updates 2"
    job(R3F, tmp_path, flags, **on_two())
    (tmp_path / "checkpoint_1_2-shard1.pt").replace(tmp_path / "checkpoint_last-shard1.pt")
    assert_all_stop(job(R3F, tmp_path, flags, **on_two(check=False)), "different updates (2 to 4)")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (out_of_memory(2)[0], "out of memory"),
        (partial(faults.fail_in_model, KeyError("lengths"), 2), "KeyError: 'lengths'"),
    ],
)
def test_trouble_on_one_rank_stops_all(job, tmp_path, fault, cause):
    run = job(R3F, tmp_path, f"{FLAGS} {PER_LAYER}", **on_two(fault, check=False))
    assert_all_stop(run, cause, rank=1)


@pytest.mark.parametrize("fault", [partial(use_logits, None, after=0), partial(use_logits, 1)])
def test_logits_that_all_ranks_build_or_one_alone(job, tmp_path, fault):
    job(R3F, tmp_path, f"{FLAGS} {PER_LAYER}", **on_two(fault))
    job(R3F, tmp_path / "plain", FLAGS, ranks=2)
    assert_same_weights(saved(tmp_path), saved(tmp_path / "plain"))


def test_what_cannot_be_sharded_is_refused_at_the_start(job, data, tmp_path):
    flags, how = f"{FLAGS} {SHARDED}", on_two(check=False)
    cached = job("contrastive", tmp_path, f"{flags} --gradient-cache-size 2", **how)
    assert_all_stop(cached, "fully_sharded cannot be used: --gradient-cache-size runs")
    model = MULTILINGUAL["multilingual_translation"]
    pairs = train(data / "multi", tmp_path, f"{flags} --criterion {R3F}", model=model, **how)
    assert_all_stop(pairs, "fully_sharded cannot be used: the task runs each language pair's")

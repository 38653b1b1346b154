"""Two real ranks, of which one meets trouble: all go on, or all stop and say why."""

import re
import signal
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fairseq_ext.compat import SWITCH, presets
from tests.support import commands, faults
from tests.support.catalogue import JOBS, SCRIPTED
from tests.support.commands import (
    NO_CASE,
    ON_MAIN,
    ROOT,
    TORCHRUN,
    TRAINING,
    assert_ranks_agree,
    assert_same_weights,
    execute,
    main_only,
    resumes_exactly,
    train,
)

R3F = "label_smoothed_cross_entropy_r3f"
LEGACY = "--ddp-backend legacy_ddp"
TWO = {"ranks": 2, "timeout": 100}
NOT_ON_MAIN = pytest.mark.skipif(ON_MAIN, reason="the ranks would diverge there")


def out_of_memory(call, **where):
    return [partial(faults.fail_in_model, faults.OUT_OF_MEMORY, call, **where)]


def assert_all_stop(run, cause, rank=None):
    """With `rank`, that one has the cause and its traceback. The others lose their connection."""
    for number, outcome in enumerate(run.outcomes):
        assert outcome.code == 1 and "HUNG" not in outcome.output, outcome.output[-3000:]
        if rank in (None, number):
            assert cause in outcome.output.partition("Traceback")[2], outcome.output[-3000:]


def test_the_catalogue_is_whole():
    from tests.test_docs import OURS

    assert sorted(JOBS) == sorted(presets.CRITERIONS) == OURS


@pytest.mark.parametrize("criterion", JOBS)
@resumes_exactly
@pytest.mark.sampled("cross_entropy_r3f")
def test_a_run_that_meets_every_fault_ends_where_an_unbroken_one_does(job, tmp_path, criterion):
    flags = "--max-update 7 --save-interval-updates 1 --keep-interval-updates 1 --dropout 0.1"
    flags = flags.removesuffix("--dropout 0.1" * (criterion == "weighted_model_loss"))
    flags += " --disable-validation --batch-size 2"
    unbroken = job(criterion, tmp_path / "unbroken", flags, **TWO)
    again = partial(job, criterion, tmp_path, flags, check=False, **TWO)

    assert_all_stop(again(prelude=out_of_memory(2)), "out of memory", rank=1)
    # A speech job's epoch ends at update 4, whose checkpoint is written and not copied.
    for point in ("copying", "writing", "renaming"):
        killed = again(prelude=[partial(faults.kill_in_save, point)], die_together=True)
        assert killed.outcomes[0].code == -signal.SIGKILL and len(killed.records()) == 2
    assert_all_stop(
        again(prelude=[faults.fill_disk]), "File too large. Earlier checkpoints", rank=0
    )
    assert not list(tmp_path.glob("checkpoint_*[0-9].pt.tmp"))

    resumed = again(check=True)
    assert resumed.column("num_updates") == [5, 6, 7]
    assert_ranks_agree(resumed)
    assert_same_weights(resumed.weights, unbroken.weights, tolerance=1e-6)


def test_the_rank_that_outlives_a_kill_stops(job, tmp_path):
    run = job(
        R3F,
        tmp_path,
        "--max-update 9 --save-interval-updates 1",
        check=False,
        **TWO,
        prelude=[partial(faults.kill_in_save, "copying")],
    )
    assert [outcome.code for outcome in run.outcomes] == [-signal.SIGKILL, 1]


@pytest.mark.parametrize(
    ("flags", "where"),
    [
        (LEGACY, {"call": 2}),
        (LEGACY, {"call": 1, "backward": True}),
        (f"{LEGACY} --update-freq 2", {"call": 1}),
        pytest.param("--ddp-backend pytorch_ddp --update-freq 2", {"call": 3}, marks=NOT_ON_MAIN),
        ("--ddp-backend pytorch_ddp", {"call": 1, "training": False}),
    ],
)
def test_out_of_memory_is_survived_as_in_stock(job, tmp_path, flags, where):
    flags += " --max-update 3 --batch-size 4 --no-save"
    run = job("fused_cross_entropy", tmp_path, flags, prelude=out_of_memory(**where), **TWO)
    assert_ranks_agree(run)
    assert "Ran out of memory" in run.outcomes[1].output and run.column("num_updates") == [1, 2, 3]


@main_only
def test_ranks_that_would_diverge_after_out_of_memory_stop(job, tmp_path):
    flags = "--ddp-backend pytorch_ddp --update-freq 2 --max-update 3 --batch-size 4"
    run = job("fused_cross_entropy", tmp_path, flags, prelude=out_of_memory(3), check=False, **TWO)
    assert_all_stop(run, "This batch cannot be skipped", rank=1)


def test_stock_hangs_on_out_of_memory_inside_no_sync_without_the_repair(data, tmp_path):
    flags = f"{LEGACY} --update-freq 2 --max-update 3 --batch-size 4 --no-save"
    how = {"user_dir": None, "prelude": out_of_memory(1), "ranks": 2}
    assert_ranks_agree(mended := train(data, tmp_path, flags, **how))
    assert [x.output.count("repair legacy-ddp-recovery") for x in mended.outcomes] == [0, 1]
    broken = train(
        data, tmp_path, flags, env={SWITCH: "legacy-ddp-recovery"}, check=False, timeout=20, **how
    )
    assert all(outcome.code for outcome in broken.outcomes)


@pytest.mark.parametrize("flags", [LEGACY, f"{LEGACY} --update-freq 2"])
def test_contrastive_stops_when_one_rank_is_out_of_memory(job, tmp_path, flags):
    run = job(
        "contrastive",
        tmp_path,
        f"{flags} --max-update 3",
        prelude=out_of_memory(1),
        check=False,
        **TWO,
    )
    assert_all_stop(run, "the criterion may communicate", rank=1)


@pytest.mark.parametrize(
    ("flags", "where", "reason"),
    [
        ("", {"call": 2, "rank": None, "backward": True}, "pytorch_ddp sends gradients"),
        ("--update-freq 2 --broadcast-buffers", {"call": 1}, "--broadcast-buffers communicates"),
    ],
)
def test_out_of_memory_stops_at_once_where_ddp_communicates(job, tmp_path, flags, where, reason):
    flags += " --ddp-backend pytorch_ddp --max-update 3 --batch-size 4 --no-save"
    run = job(R3F, tmp_path, flags, prelude=out_of_memory(**where), check=False, **TWO)
    assert_all_stop(run, "CUDA out of memory. Tried to allocate 2.00 GiB (This batch", rank=1)
    assert reason in run.outcomes[1].output and len(run.records()) == where["call"] - 1


@pytest.mark.parametrize(("flags", "call"), [("", 2), ("--update-freq 2 --fp16", 4)])
def test_an_update_that_no_rank_can_hold_is_not_counted(job, tmp_path, flags, call):
    flags += f" {LEGACY} --max-update 3 --batch-size 2 --no-save --fp16-init-scale 4"
    run = job(R3F, tmp_path, flags, prelude=out_of_memory(call, rank=None), **TWO)
    assert_ranks_agree(run)
    assert run.column("num_updates") == [1, 2, 3] and "every rank ran out of memory" in run.log
    assert min(run.column("loss")) > 1 and min(run.column("gnorm")) > 0
    assert len(set(run.column("loss_scale"))) == 1


def test_micro_batches_whose_gradients_were_lost_leave_the_sample_size(job, tmp_path):
    flags = f"{LEGACY} --update-freq 3 --max-update 1 --batch-size 4 --no-save"
    run = job(R3F, tmp_path, flags, prelude=out_of_memory(2), **TWO)
    assert run.column("bsz") == [3 * 4 + 4]


def scripted(data, folder, flags, **how):
    flags = f"--lr 1e-4 --max-update 4 {flags}"
    return train(data, folder, flags, model="--arch scripted", user_dir=SCRIPTED, **TWO, **how)


def test_a_users_criterion_is_taken_to_communicate_unless_it_says_otherwise(data, tmp_path):
    how = {"prelude": out_of_memory(1)}
    stopped = scripted(data, tmp_path, f"--criterion communicating {LEGACY}", check=False, **how)
    assert_all_stop(stopped, "can set communicates = False", rank=1)
    assert_ranks_agree(scripted(data, tmp_path, f"--criterion every_statistic {LEGACY}", **how))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (partial(faults.fail_in_model, KeyError("lengths"), 2), "KeyError: 'lengths'"),
        (partial(faults.fail_in_model, KeyError("x"), 1, rank=0, training=False), "KeyError: 'x'"),
        (faults.fail_in_loader, "IndexError: a corrupt sentence"),
    ],
)
def test_a_bad_batch_on_one_rank(job, tmp_path, fault, cause):
    run = job(R3F, tmp_path, "--max-update 9", prelude=[fault], check=False, **TWO)
    assert_all_stop(run, cause, rank=getattr(fault, "keywords", {}).get("rank", 1))


def dawdle():
    """The second rank is slow, and both list their threads."""
    from fairseq.models import BaseFairseqModel

    def hook(module, *_):
        if isinstance(module, BaseFairseqModel) and module.training:
            print("THREADS", [thread.name for thread in threading.enumerate()])
            time.sleep(pauses.pop() if pauses and dist.get_rank() else 0)

    pauses = [6]
    torch.nn.modules.module.register_module_forward_hook(hook)


def test_a_slow_rank_ends_nothing_and_no_thread_is_ours(job, tmp_path):
    flags = f"{LEGACY} --max-update 2 --data-buffer-size 0 --no-save"
    run = job(R3F, tmp_path, flags, prelude=[dawdle], **TWO)
    assert set(re.findall("THREADS (.*)", run.log)) == {"['MainThread']"}


def test_a_checkpoint_is_finished_when_another_rank_fails_meanwhile(job, tmp_path):
    flags = "--max-update 3 --save-interval-updates 1 --disable-validation"
    prelude = [faults.save_slowly, partial(faults.fail_in_model, KeyError("lengths"), 2)]
    assert_all_stop(job(R3F, tmp_path, flags, prelude=prelude, check=False, **TWO), "lengths", 1)
    assert job(R3F, tmp_path, flags, **TWO).column("num_updates") == [2, 3]


@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
@pytest.mark.sampled(NO_CASE)
def test_a_launcher_ends_every_rank_with_the_traceback_and_the_run_resumes(
    data, tmp_path, launcher
):
    start = {
        "spawn": "python -m tests.support.spawned --distributed-world-size 2",
        "torchrun": f"{TORCHRUN} fairseq-train",
    }[launcher]
    flags = (
        f"{data} --user-dir {SCRIPTED} {TRAINING} --arch scripted --script fails --lr 1e-4 "
        f"--criterion weighted_model_loss --max-update 2 --save-interval-updates 1 "
        f"--save-dir {tmp_path}"
    )
    failed = execute(
        f"{start} {flags}",
        cwd=ROOT,
        env={"FAIL_AFTER": f"{tmp_path}/checkpoint_last.pt"},
        check=False,
    )
    assert failed.returncode and re.search(
        r"in forward\n.*\n(.*\n)?.*IndexError: a bad batch", failed.stdout
    )
    assert commands.run("train", flags, ranks=2).column("num_updates") == [2]


def use_logits(rank, after=1):
    """After so many batches, this rank's model reads its own logits."""
    from fairseq.models.transformer import TransformerDecoderBase

    output_layer, calls = TransformerDecoderBase.output_layer, []

    def reading(decoder, features):
        logits = output_layer(decoder, features)
        calls.append(True)
        return (
            logits.clamp(max=1e4)
            if sum(calls) > after and rank in (None, dist.get_rank())
            else logits
        )

    TransformerDecoderBase.output_layer = reading


def test_a_head_that_one_rank_cannot_fuse(job, tmp_path):
    flags = "--max-update 4 --no-save"
    run = job(R3F, tmp_path, flags, prelude=[partial(use_logits, 1)], **TWO)
    assert ["takes the logits path" in outcome.output for outcome in run.outcomes] == [False, True]
    assert_same_weights(run.weights, job(R3F, tmp_path, flags, **TWO).weights)

import subprocess
import sys
from statistics import fmean, median

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fairseq_ext.criterions._monitor import _slowest_rank
from tests.support.commands import NO_CASE, ROOT, TRANSFORMER, train
from tests.support.models import build
from tests.support.pool import on_ranks
from tests.support.references import Operations

FLAGS = "--criterion fused_label_smoothed_cross_entropy --running-statistics --running-window 4"


@pytest.mark.parametrize(("ranks", "stop"), [(1, 3), (1, 5), (2, 4)])
def test_windows_are_right_and_survive_a_resume(data, tmp_path, ranks, stop):
    first = train(data, tmp_path, f"{FLAGS} --max-update {stop}", ranks=ranks)
    records = (
        first.records() + train(data, tmp_path, f"{FLAGS} --max-update 9", ranks=ranks).records()
    )
    assert len(records) == 9
    for key in ("loss", "gnorm"):
        for count, record in enumerate(records, 1):
            history = [r[key] for r in records[:count]]
            expected = [
                median(history[-4:]),
                fmean(history[-4:]),
                max(history[-4:]),
                fmean(history),
            ]
            logged = [record[f"{key}_{kind}"] for kind in ("median", "mean", "max", "run_mean")]
            assert logged == pytest.approx(expected, abs=1e-3)
    assert all(r["update_time"] > 0 and r["data_wait"] > 0 for r in records)
    peaks = [record["peak_mem_gb"] for record in records]
    assert peaks == sorted(peaks) and 0.05 < peaks[0] < 8


@pytest.mark.slow
@pytest.mark.sampled(NO_CASE)
def test_peak_memory_is_not_that_of_the_program_that_started_the_run():
    script = (
        "from fairseq_ext.adapters.trainer import peak_gigabytes as peak;"
        "print(peak(None, {})); b'x' * 2**28; print(peak(None, {}))"
    )
    _held_by_the_launcher = b"x" * int(1.5 * 2**30)
    first, later = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    assert first < 1.5 and 0.1 < later - first < 0.3


def test_time_left_follows_the_first_limit():
    from types import SimpleNamespace

    from fairseq_ext.adapters.trainer.progress import Progress

    progress = Progress(epoch=2, done_in_epoch=1, updates_per_epoch=10)

    def left(**limits):
        limits = SimpleNamespace(
            **{"max_update": 0, "max_epoch": 0, "stop_time_hours": 0, **limits}
        )
        trainer = SimpleNamespace(cfg=SimpleNamespace(optimization=limits))
        trainer.get_num_updates, trainer.cumulative_training_time = lambda: 11, lambda: 600
        return progress.seconds_left(trainer, seconds_per_update=3)

    assert (left(max_update=21), left(max_epoch=3), left(stop_time_hours=1)) == (30, 57, 3000)
    assert left(max_update=21, max_epoch=3) == 30


def test_time_left_counts_the_updates_of_whole_epochs(data, tmp_path):
    flags = "--criterion weighted_model_loss --running-statistics --script slow --max-epoch 2"
    flags += " --lr 1e-4 --no-save --disable-validation"
    run = train(
        data, tmp_path, flags, model="--arch scripted", user_dir=ROOT / "tests/support/scripted"
    )
    for left, record in zip(range(9, -1, -1), run.records(), strict=True):
        expected = left * (record["update_time"] + record["data_wait"])
        assert record["eta"] == pytest.approx(expected, abs=0.51)


def test_tensorboard_and_plain_fairseq(data, tmp_path):
    train(data, tmp_path, f"{FLAGS} --max-update 3 --tensorboard-logdir {tmp_path}")
    events = EventAccumulator(str(tmp_path / "train_inner")).Reload()
    assert {"loss_median", "update_time", "data_wait", "eta", "peak_mem_gb"} <= {
        *events.Tags()["scalars"]
    }
    stock = "--criterion label_smoothed_cross_entropy --max-update 4"
    assert train(data, tmp_path, stock, user_dir=None).column("num_updates") == [4]


def test_statistics_read_no_tensor_in_forward(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FLAGS} --report-accuracy")
    criterion(model, sample)  # the first batch is probed
    with Operations() as bare:
        model(**sample["net_input"])
    with Operations() as ours:
        criterion(model, sample)
    # The head's one read finds the rows that are not padding.
    assert ours.host_reads == bare.host_reads + 1


def of_the_slowest_rank():
    rank = torch.distributed.get_rank()
    return _slowest_rank([rank + 1.0, 5.0 - rank], torch.device("cpu"))


def test_times_and_memory_are_the_highest_of_any_rank():
    assert on_ranks(2, of_the_slowest_rank) == [[2, 5], [2, 5]]

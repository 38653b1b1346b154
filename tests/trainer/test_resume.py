"""Resuming with the same command, and on data that is not the same."""

import os
import shutil
from functools import partial

import pytest
import torch
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from fairseq_ext.compat import SWITCH
from fairseq_ext.tools.classification.prepare import prepare
from tests.support import faults
from tests.support.commands import DECODER, ENCODER, assert_same_weights, train
from tests.support.tables import train_classifier, write_csv

FUSED = "--criterion fused_cross_entropy"
EVERY_UPDATE = "--save-interval-updates 1 --max-update 4 --disable-validation"


def test_r3f_on_a_model_that_cannot_be_fused(data, tmp_path):
    model = f"--arch lightconv {ENCODER} {DECODER} --encoder-kernel-size-list [3] "
    model += "--decoder-kernel-size-list [3]"
    flags = "--criterion label_smoothed_cross_entropy_r3f --eps 0.1 --max-update"
    whole = train(data, tmp_path / "whole", f"{flags} 4", model=model)
    train(data, tmp_path, f"{flags} 2", model=model)
    assert_same_weights(train(data, tmp_path, f"{flags} 4", model=model).weights, whole.weights, 0)


def test_a_kill_while_the_last_checkpoint_is_copied(data, tmp_path):
    kill = {"prelude": [partial(faults.kill_in_save, "copying")], "check": False, "user_dir": None}
    train(data, tmp_path / "bare", EVERY_UPDATE, env={SWITCH: "atomic-checkpoints"}, **kill)
    with pytest.raises(Exception, match="truncated"):
        load_checkpoint_to_cpu(f"{tmp_path}/bare/checkpoint_last.pt")
    train(data, tmp_path, EVERY_UPDATE, **kill)
    assert train(data, tmp_path, EVERY_UPDATE, user_dir=None).column("num_updates") == [2, 3, 4]
    assert not list(tmp_path.glob("*.tmp"))


def test_a_write_that_fails_once_leaves_a_sound_checkpoint(data, tmp_path):
    prelude = [partial(faults.fill_disk, recover=True)]
    train(data, tmp_path, "--max-update 1 --disable-validation", prelude=prelude, user_dir=None)
    assert load_checkpoint_to_cpu(f"{tmp_path}/checkpoint_last.pt")["model"]


def test_a_linked_last_checkpoint_is_written_through_as_in_stock(data, tmp_path):
    train(data, tmp_path, f"{EVERY_UPDATE} --max-update 1", user_dir=None)
    last, elsewhere = tmp_path / "checkpoint_last.pt", tmp_path / "elsewhere.pt"
    last.rename(elsewhere)
    last.symlink_to(elsewhere)
    elsewhere.chmod(0o640)
    train(data, tmp_path, f"{EVERY_UPDATE} --max-update 2", user_dir=None)
    assert last.is_symlink() and elsewhere.stat().st_mode & 0o777 == 0o640
    assert load_checkpoint_to_cpu(str(last))["optimizer_history"][-1]["num_updates"] == 2


def test_patience_runs_out_across_a_resume(data, tmp_path):
    flags = f"{FUSED} --lr 0 --patience 3 --batch-size 40"
    assert train(data, tmp_path / "unbroken", flags).column("num_updates")[-1] == 4
    train(data, tmp_path, f"{flags} --save-interval-updates 1", kill_at=3, check=False)
    assert train(data, tmp_path, flags).column("num_updates") == [4]


def give_the_criterion_a_parameter():
    from fairseq.criterions.cross_entropy import CrossEntropyCriterion

    init = CrossEntropyCriterion.__init__

    def init_with_scale(criterion, task, sentence_avg):
        init(criterion, task, sentence_avg)
        criterion.scale = torch.nn.Parameter(torch.ones(()))

    CrossEntropyCriterion.__init__ = init_with_scale


def test_a_criterions_parameters_start_afresh_in_fine_tuning(data, tmp_path):
    train(data, tmp_path, "--max-update 1", user_dir=None)
    flags = f"--finetune-from-model {tmp_path}/checkpoint_last.pt --max-update 1 --no-save"
    how = {"user_dir": None, "prelude": [give_the_criterion_a_parameter]}
    tune = partial(train, data, tmp_path / "tuned", flags, **how)
    assert "the criterion's scale start afresh" in tune().log
    assert "architectures match" in tune(env={SWITCH: "fresh-criterion"}, check=False).log


def test_a_recognisers_rows_follow_their_letters(data, recogniser, tmp_path):
    flags = "--criterion fused_ctc --max-update 1 --lr 0"
    first = train(data / "audio", tmp_path, flags, model=recogniser("wav2vec"))
    other = shutil.copytree(data / "audio", tmp_path / "other")
    (other / "dict.ltr.txt").write_text("| 1\nC 1\nA 1\nB 1\n")
    flags += f" --finetune-from-model {tmp_path}/checkpoint_last.pt"
    tuned = train(other, tmp_path / "tuned", flags, model=recogniser("wav2vec"))
    rows = [run.weights["w2v_encoder.proj.weight"] for run in (first, tuned)]
    assert rows[1].equal(rows[0][[0, 1, 2, 3, 7, 6, 4, 5]])
    assert tuned.column("loss", "valid") == first.column("loss", "valid")


def test_a_finished_run_trains_no_further(data, tmp_path):
    train(data, tmp_path, f"{FUSED} --max-update 2")
    before = os.stat(tmp_path / "checkpoint_last.pt").st_mtime_ns
    assert not train(data, tmp_path, f"{FUSED} --max-update 2").records()
    assert os.stat(tmp_path / "checkpoint_last.pt").st_mtime_ns == before


def test_reordered_labels_are_refused_unless_fine_tuning(tmp_path):
    rows = [(f"text {label}", label) for label in "aabbcc"]
    for name, extra in (("first", []), ("second", [("text c", "c")])):
        table = write_csv(tmp_path / f"{name}.csv", rows + extra)
        prepare({"train": table, "valid": table}, tmp_path / name)
    train_classifier(tmp_path / "first", tmp_path, "--max-update 1")
    again = partial(train_classifier, tmp_path / "second", tmp_path)
    assert "label dictionary changed since it was saved" in again("--max-update 2", check=False).log
    resets = "--reset-optimizer --reset-dataloader --reset-meters --max-update 1"
    tuned = again(resets)
    assert tuned.column("num_updates") == [1] and "stand for other words or labels" in tuned.log


@pytest.mark.parametrize(
    "change", [lambda x: x[::-1], lambda x: x + [f"n{i} 1\n" for i in range(8)]]
)
def test_a_changed_dictionary_is_refused(data, tmp_path, change):
    copy = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("speech"))
    train(copy, tmp_path, f"{FUSED} --max-update 1")
    words = copy / "dict.tgt.txt"
    words.write_text("".join(change(words.read_text().splitlines(keepends=True))))
    refused = train(copy, tmp_path, f"{FUSED} --max-update 2", check=False)
    assert "the data's target dictionary changed" in refused.log and not refused.records()


@pytest.mark.parametrize(
    ("name", "stock", "key"),
    [
        ("sentence_prediction_r3f", "sentence_prediction", "accuracy"),
        ("weighted_model_loss", "model", "loss_main"),
    ],
)
def test_taking_over_in_mid_epoch_replaces_stocks_meters(job, tmp_path, name, stock, key):
    again = partial(job, name, tmp_path, own_flags=False)
    again(f"--criterion {stock} --max-update 2")
    ours = again("--max-update 4")
    assert ours.column(key, "train")[0] == pytest.approx(sum(ours.column(key)) / 2, rel=2e-3)
    again(f"--criterion {stock} --max-update 5")

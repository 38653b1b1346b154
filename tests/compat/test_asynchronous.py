"""--write-checkpoints-asynchronously, in a job that uses nothing else of ours."""

import signal
from functools import partial

import pytest
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from fairseq_ext.compat import SWITCH
from tests.support import faults
from tests.support.commands import assert_same_weights, train

FLAGS = "--write-checkpoints-asynchronously --max-update 4 --save-interval-updates 1"


def updates_in_every_file(folder):
    states = {path.name: load_checkpoint_to_cpu(str(path)) for path in folder.glob("*.pt")}
    return {name: x["optimizer_history"][-1]["num_updates"] for name, x in states.items()}


def test_every_file_is_whole(data, tmp_path):
    run = train(data, tmp_path, FLAGS, user_dir=None)
    found = updates_in_every_file(tmp_path)
    assert found.pop("checkpoint_last.pt") == 4 and found.pop("checkpoint_best.pt")
    assert found == {f"checkpoint_1_{n}.pt": n for n in (1, 2, 3, 4)}
    last = load_checkpoint_to_cpu(str(tmp_path / "checkpoint_last.pt"))
    assert_same_weights(last["model"], run.weights, tolerance=0)
    assert run.log.count("training waits for each checkpoint") == 1


def test_stock_leaves_no_last_checkpoint_without_the_repair(data, tmp_path):
    train(data, tmp_path, FLAGS, user_dir=None, env={SWITCH: "async-checkpoints"}, check=False)
    assert not (tmp_path / "checkpoint_last.pt").exists()


@pytest.mark.parametrize("point", faults.SAVE_POINTS)
def test_a_kill_and_then_a_full_disk_lose_nothing(data, tmp_path, point):
    again = partial(train, data, tmp_path, FLAGS, user_dir=None, check=False)
    killed = again(prelude=[partial(faults.kill_in_save, point)])
    assert killed.outcomes[0].code == -signal.SIGKILL
    before = updates_in_every_file(tmp_path)
    full = again(prelude=[faults.fill_disk])
    assert full.outcomes[0].code == 1 and "File too large. Earlier checkpoints" in full.log
    assert updates_in_every_file(tmp_path) == before and before["checkpoint_last.pt"] == 1
    assert again(check=True).column("num_updates") == [2, 3, 4]

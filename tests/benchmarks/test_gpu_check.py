import time

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.contenders import Problem
from benchmarks.report import OURS
from fairseq_ext.functional._triton import launchers
from tests.support.processes import assert_success, launch
from tests.support.references import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="with a GPU, run make gpu-check itself")


def test_the_rehearsal_prints_every_table():
    (outcome,) = outcomes = launch(gpu_check.main, ["--rehearse", "--no-peers"])
    assert_success(outcomes)
    assert outcome.output.count(" ok") == 18 and "FAIL" not in outcome.output
    assert outcome.output.count(f"| {OURS} |") == 11 and "Error:" not in outcome.output


def test_a_wrong_kernel_fails_the_parity_check(monkeypatch, capsys):
    launch_kernel = launchers._launch

    def wrong(name, programs, tile, *arguments):
        launch_kernel(name, programs, tile, *arguments)
        tile.mul_(1.05 if name == "write_gradient" and arguments[-3:] == (2, 1, 0) else 1)

    monkeypatch.setattr(launchers, "_launch", wrong)
    assert not gpu_check.parity(Problem(3, 16, 37), [torch.float16])
    assert capsys.readouterr().out.count("FAIL") == 1


def test_a_peer_that_fails_or_stalls_is_left_out_with_the_reason(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "_SECONDS_PER_PEER", 0.05)
    peers = {"broken": lambda: 1 / 0, "slow": lambda: time.sleep(60)}
    gpu_check.Race("cpu", rounds=1).run("title", {OURS: lambda: None}, peers)
    output = capsys.readouterr().out
    assert "- broken: ZeroDivisionError" in output and "- slow: _TooSlow: still" in output
    assert f"| {OURS} |" in output

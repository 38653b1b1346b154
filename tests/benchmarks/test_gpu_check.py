import json
import time
import zipfile

import pytest
import torch

from benchmarks.contenders import HEADS, Problem
from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import bundle, parity, timing, training, updates
from benchmarks.gpu_check.report import Report
from benchmarks.recipes import RECIPES
from benchmarks.report import OURS
from fairseq_ext.functional._triton import launchers
from tests.support.commands import NO_CASE
from tests.support.processes import assert_success, launch
from tests.support.references import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="with a GPU, run make gpu-check itself")


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path, seconds=500)


@pytest.mark.sampled(NO_CASE)
def test_the_rehearsal_writes_every_table(tmp_path):
    flags = ["--rehearse", "--no-peers", "--no-updates", "--no-training", f"--output={tmp_path}"]
    assert_success(launch(gpu_check.main, flags))
    page = (tmp_path / "report.md").read_text()
    assert page.count(" ok") == 4 * len(HEADS) + 2 and "FAIL" not in page
    assert page.count(f"| {OURS} |") == len(HEADS) + 8 and "Error:" not in page
    assert page.count("Fastest: ") == 4


@pytest.mark.sampled("^$")  # it starts fairseq nine times
def test_each_job_trains_beside_stock(report):
    with training.folder_with_fairseq(report) as scratch:
        training.beside_stock(report, scratch, training.REHEARSAL)
    assert not report.failures and report.page.read_text().count(" ok") == 5


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled("^$")  # each starts fairseq
def test_whole_updates_are_timed_with_each_optimiser(report, name):
    with training.folder_with_fairseq(report) as scratch:
        updates.of_recipes(report, scratch, "cpu", [name])
    assert not report.failures and report.page.read_text().count(" ok") == 3


def test_the_updates_that_were_timed_before_a_crash_are_judged(report, monkeypatch, tmp_path):
    def crash(_, __, ___, log):
        runs = {"stock": (10, 4), "right": (10.1, 2), "wrong": (10.5, 1)}
        lines = [[x, {"loss": a, "seconds": [b, b], "peak": 2**30}] for x, (a, b) in runs.items()]
        log.write_text("".join(f"timed: {json.dumps(x)}\n" for x in [*lines, ["large", {}]]))
        raise RuntimeError("it died")

    monkeypatch.setattr(updates, "run_module", crash)
    updates.of_recipes(report, tmp_path, "cuda", ["GPT"])
    assert report.failures == ["whole updates of GPT", "GPT, wrong"]
    page = report.page.read_text()
    assert "| right | 10.100 ok | 2000.0 | 2.00 | 2000.0 | 2.00 | 1.0 |" in page
    assert "| large | out of memory |" in page


def test_a_loss_that_leaves_stocks_fails(report, monkeypatch, tmp_path):
    losses = iter([10.0, 10.1, 10.5])
    monkeypatch.setattr(training, "_train", lambda *_: training.Run(next(losses), 1, 1))
    job = training._jobs(training.FULL)["text"]
    training._compare(report, tmp_path, training.FULL, "text", job)
    assert report.failures == [f"text, {OURS}, R3F and R-Drop"]


def test_a_wrong_kernel_fails_the_parity_check(report, monkeypatch):
    launch_kernel = launchers._launch

    def wrong(name, programs, tile, *arguments, **how):
        launch_kernel(name, programs, tile, *arguments, **how)
        r3f = name == "write_gradient" and (how["VIEWS"], how["TEACHERS"]) == (2, 0)
        tile.mul_(1.05 if r3f else 1)

    monkeypatch.setattr(launchers, "_launch", wrong)
    parity.heads(report, Problem(3, 16, 37), [torch.float16])
    assert report.failures == ["R3F, fp16, triton"]


def test_the_sweep_launches_each_shape(report, monkeypatch):
    launch_kernel, seen = launchers._launch, set()

    def watched(*arguments, **how):
        seen.add((launchers._LANES, launchers._WARPS))
        launch_kernel(*arguments, **how)

    monkeypatch.setattr(launchers, "_launch", watched)
    timing.Race(report, "cpu", 1).launch_shapes("cross-entropy", Problem(2, 8, 16), [(32, 1)])
    assert seen == {(32, 1), (launchers._LANES, launchers._WARPS)} and not report.failures


def test_what_fails_or_outlasts_the_deadline_is_named_and_the_page_keeps_the_rest(tmp_path):
    report = Report(tmp_path, seconds=3)
    race = timing.Race(report, "cpu", rounds=1)
    race.run("first", {OURS: lambda: None, "broken": lambda: 1 / 0})
    assert not report.failures
    race.run("second", {"slow": lambda: time.sleep(600), OURS: lambda: time.sleep(600)})
    page = report.page.read_text()
    assert "- broken, in first: ZeroDivisionError" in page
    assert "- slow, in second: TooSlow: out of time" in page
    assert page.count(f"| {OURS} |") == 1 and report.failures == [f"{OURS}, in second"]


def test_a_bundle_is_unpacked_if_there_is_one(tmp_path):
    assert not bundle.unpack(tmp_path / "path", tmp_path / "absent")
    with zipfile.ZipFile(tmp_path / "a-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("a/__init__.py", "")
    assert bundle.unpack(tmp_path / "path", tmp_path)
    assert (tmp_path / "path/a/__init__.py").exists()

"""What each release wrote still resumes and predicts."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

import fairseq_ext
from tests.released.make import AMP, PRESETS, RUNS, SAVED_AT, UNBROKEN_UNTIL
from tests.support import faults
from tests.support.commands import ON_MAIN, USER_DIR, assert_same_weights, run

pytestmark = pytest.mark.skipif(ON_MAIN, reason="it cannot load the release's checkpoints")
RELEASES = {"3f90e0f": RUNS, **dict.fromkeys(("fceed8e", "44b9de2", "07922ee"), RUNS | PRESETS)}


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.tar.xz"), tmp_path)
    return tmp_path


def resume(folder, name, **how):
    flags = f"--user-dir {USER_DIR} --save-dir {name}-{SAVED_AT} --max-update {UNBROKEN_UNTIL}"
    return run(
        "train", f"{(RUNS | PRESETS)[name]} {flags}", prelude=[partial(os.chdir, folder)], **how
    )


@pytest.mark.parametrize(
    ("stored", "name"),
    [(release, name) for release, runs in RELEASES.items() for name in runs],
    indirect=["stored"],
)
@pytest.mark.sampled("3f90e0f|07922ee|r3f")
def test_resumes_to_where_that_release_went(stored, name):
    resumed = resume(stored, name)
    assert resumed.column("num_updates") == [4, 5, 6]
    ours, theirs = (
        load_checkpoint_to_cpu(f"{stored}/{name}-{updates}/checkpoint_last.pt")
        for updates in (SAVED_AT, UNBROKEN_UNTIL)
    )
    assert_same_weights(ours["model"], theirs["model"])
    # The window of the running statistics has come along.
    assert resumed.column("loss_run_mean")[0] != resumed.column("loss")[0]


@pytest.mark.parametrize("stored", ["07922ee"], indirect=True)
def test_a_stock_criterion_under_amp_keeps_the_repair_that_it_had(stored):
    def weights(updates):
        return load_checkpoint_to_cpu(f"{stored}/amp-{updates}/checkpoint_last.pt")["model"]

    before, theirs = weights(SAVED_AT), weights(UNBROKEN_UNTIL)
    flags = f"{AMP} --save-dir amp-{SAVED_AT} --max-update {UNBROKEN_UNTIL}"
    ours = run("train", flags, prelude=[partial(os.chdir, stored), faults.amp_on_cpu]).weights
    # By the length of the steps, since processors round their halves differently.
    name = "decoder.output_projection.weight"
    ours, theirs = ((x[name] - before[name]).norm() for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)


def test_its_fingerprint_still_guards_the_labels(stored):
    labels = stored / "labelled/label/dict.txt"
    labels.write_text("".join(reversed(labels.read_text().splitlines(keepends=True))))
    log = resume(stored, "classifier", check=False).log
    assert re.search("(dictionary or labels|label dictionary) changed", log)


def test_predicts_what_that_release_did(stored, monkeypatch):
    monkeypatch.chdir(stored)
    checkpoint = f"classifier-{SAVED_AT}/checkpoint_last.pt"
    fairseq_ext.predict(checkpoint, "table.csv", "now.jsonl", output_logits=True, cpu=True)
    now, then = (
        [json.loads(line) for line in Path(name).read_text().splitlines()]
        for name in ("now.jsonl", "predicted.jsonl")
    )
    assert [row["label"] for row in now] == [row["label"] for row in then]
    torch.testing.assert_close(*(torch.tensor([r["logits"] for r in x]) for x in (now, then)))

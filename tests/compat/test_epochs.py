"""Masks, crops and the order of batches change between epochs, and only where they failed to."""

import re
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch
from fairseq import data as datasets
from fairseq.data import BaseWrapperDataset, FairseqDataset, ListDataset
from fairseq.data.shorten_dataset import RandomCropDataset

from fairseq_ext.compat import SWITCH
from fairseq_ext.compat.changes import ADD
from fairseq_ext.compat.datasets import depends_on_epoch
from tests.compat.test_recipe_repairs import without
from tests.support.commands import (
    DECODER,
    ENCODER,
    NO_CASE,
    ROOT,
    TRAINING,
    assert_same_weights,
    execute,
    resumes_exactly,
    train,
)
from tests.support.models import LANGUAGE_MODEL, MASKED_LM, SPEECH

# With no learning, a batch's loss says which batch it is.
FROZEN = "--lr 0 --max-epoch 2 --no-save --disable-validation"
MASKED = f"{MASKED_LM} --criterion masked_lm"
CROPPED = f"{LANGUAGE_MODEL} --shorten-method random_crop --tokens-per-sample 4"
BART = (
    f"--task denoising --arch bart_base {ENCODER} {DECODER} --sample-break-mode eos --mask 0.3 "
    "--replace-length 1"
)


def by_epoch(run):
    losses = run.column("loss")
    return losses[: len(losses) // 2], losses[len(losses) // 2 :]


def changed_by(run):
    return re.findall(r"the repair (\S+) changes this job's numbers", run.log)


def way_back(run):
    return {"env": {SWITCH: re.findall(rf"{SWITCH}=(\S+)", run.log)[-1]}}


@pytest.mark.parametrize(
    ("model", "repair"), [(MASKED, "stale-loader"), (CROPPED, "stale-crops")], ids=["mask", "crop"]
)
def test_each_epoch_is_new_and_the_log_gives_the_way_back(data, tmp_path, model, repair):
    fit = partial(train, data / "lm", tmp_path, model=model, user_dir=None)
    mended = fit(f"{FROZEN} --num-workers 1")
    first, second = by_epoch(mended)
    assert (first, second) == by_epoch(fit(FROZEN))
    assert sorted(first) != sorted(second) and changed_by(mended) == [repair]
    stock = fit(f"{FROZEN} --num-workers 1", **way_back(mended))
    assert by_epoch(stock)[0] == first and sorted(by_epoch(stock)[1]) == sorted(first)
    assert not changed_by(stock)


def test_batches_are_shuffled_after_the_curriculum(data, tmp_path):
    fit = partial(train, data, tmp_path, user_dir=None)
    shuffled, mended = fit(FROZEN), fit(f"{FROZEN} --curriculum 1")
    first, second = by_epoch(mended)
    assert first != by_epoch(shuffled)[0]
    assert first != second == by_epoch(shuffled)[1]
    assert (changed_by(shuffled), changed_by(mended)) == ([], ["stale-loader"])


@pytest.mark.parametrize("job", ["shards", "resampled", "unrotated", "uncropped"])
@pytest.mark.sampled("shards|resampled")
def test_a_job_that_lacks_the_fault_is_untouched(data, tmp_path, job):
    source, model = {
        "shards": (f"{data}/lm:{data}/lm", f"{BART} --rotate 0.3"),
        "resampled": (tmp_path / "speech", f"{SPEECH} --train-subset train,train2"),
        "unrotated": (data / "lm", f"{BART} --rotate 0"),
        "uncropped": (data / "lm", f"{CROPPED} --tokens-per-sample 16"),
    }[job]
    if job == "resampled":
        shutil.copytree(data / "speech", source)
        shutil.copy(source / "valid.tsv", source / "train2.tsv")
        with (source / "config.yaml").open("a") as config:
            config.write("sampling_alpha: 0.5\ntransforms: {_train: [specaugment]}\n")
            config.write("specaugment: {freq_mask_N: 1, freq_mask_F: 4}\n")
    flags = "--max-epoch 2 --num-workers 1 --no-save --disable-validation"
    fit = partial(train, source, tmp_path, flags, model=model, user_dir=None)
    ours, stock = fit(), fit(env={SWITCH: "stale-loader,stale-crops"})
    # By weights, since so small a model's loss hardly depends on its source.
    name = "decoder.layers.0.fc1.weight"
    assert ours.weights[name].equal(stock.weights[name]) and not changed_by(ours)


@resumes_exactly
@pytest.mark.parametrize("model", [MASKED_LM, CROPPED], ids=["mask", "crop"])
@pytest.mark.sampled("mask")
def test_a_run_resumes_with_its_second_epoch(data, tmp_path, model):
    criterion = "fused_masked_lm" if model == MASKED_LM else "fused_cross_entropy"

    def fit(folder, **how):
        flags = f"--criterion {criterion} --num-workers 1 --save-interval-updates 6"
        return train(data / "lm", folder, f"{flags} --max-update 12", model=model, **how)

    fit(tmp_path, kill_at=6, check=False)
    assert_same_weights(fit(tmp_path).weights, fit(tmp_path / "unbroken").weights, tolerance=0)


@resumes_exactly
def test_a_run_that_began_without_a_repair_goes_on_without_it(data, tmp_path):
    flags = "--lr 0 --num-workers 1 --disable-validation --max-epoch"
    fit = partial(train, data / "lm", tmp_path, model=MASKED, user_dir=None)
    fit(f"{flags} 1")
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    del state["extra_state"]["fairseq_ext_repairs"]  # the rest is as fairseq writes it
    torch.save(state, tmp_path / "checkpoint_last.pt")
    fit(f"{flags} 2")  # its checkpoint must hand that on
    resumed = fit(f"{flags} 4 --no-save")
    assert sorted(by_epoch(resumed)[0]) == sorted(by_epoch(resumed)[1])
    assert resumed.log.count(f"To add it, set {ADD}=stale-loader") == 1 and not changed_by(resumed)
    first, second = by_epoch(fit(f"{flags} 4", env={ADD: "stale-loader"}))
    assert sorted(first) != sorted(second)


class ConcatDataset(FairseqDataset):
    """A namesake of fairseq's, with other attributes."""

    def __init__(self, *parts):
        self.parts = parts

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        for part in self.parts:
            part.set_epoch(epoch)


class Noting(BaseWrapperDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Rotating(ConcatDataset):
    def set_epoch(self, epoch):
        self.parts = self.parts[1:] + self.parts[:1]


class Shuffling(ConcatDataset):
    def set_epoch(self, epoch):
        np.random.default_rng(epoch).shuffle(self.order)


def test_a_data_set_is_judged_by_its_code_and_not_by_its_name():
    lines = ListDataset([torch.arange(9)], np.array([9]))
    crop = partial(RandomCropDataset, lines)
    alike = [lines, crop(9), datasets.ConcatDataset([lines]), datasets.SortDataset(lines, [])]
    changing = [crop(4), Noting(lines), Rotating(lines, lines), Shuffling(lines)]
    for inner in (*alike, *changing):
        outers = inner, ConcatDataset(lines, inner), BaseWrapperDataset(inner)
        assert set(map(depends_on_epoch, outers)) == {inner in changing}, inner


def print_masking_threads():
    from fairseq.data import MaskTokensDataset  # `without` imports fairseq anew

    get_item = MaskTokensDataset.__getitem__

    def telling(dataset, index):
        print(f"masked in <{threading.current_thread().name}>")
        return get_item(dataset, index)

    MaskTokensDataset.__getitem__ = telling


def test_with_no_worker_no_thread_draws_masks_beside_validation(data, tmp_path):
    """Both would seed NumPy's one stream, so that not even an unbroken run could be repeated."""

    def threads(**how):
        how.update(model=MASKED, user_dir=None, prelude=[print_masking_threads])
        # Validation never begins, since its own thread would mask too.
        flags = "--max-epoch 1 --no-save --validate-interval-updates 2 --validate-after-updates 9"
        run = train(data / "lm", tmp_path, flags, **how)
        return set(re.findall("masked in <(.*?)>", run.log)), changed_by(run)

    assert threads() == ({"MainThread"}, ["racing-masks"])
    assert len(threads(**without("racing-masks"))[0]) > 1


TELLING = """
import multiprocessing, torch
from fairseq.data import MaskTokensDataset
{choice}
get_item = MaskTokensDataset.__getitem__
def telling(dataset, index):
    if torch.utils.data.get_worker_info():  # a spawned worker has not imported this module
        print("in a forked worker", flush=True)
    return get_item(dataset, index)
MaskTokensDataset.__getitem__ = telling
"""


@pytest.mark.sampled(NO_CASE)
@pytest.mark.parametrize("choice", ["", "multiprocessing.set_start_method('spawn', force=True)"])
def test_spawned_ranks_fork_their_workers_unless_the_user_chose(data, tmp_path, choice):
    """The repair "forked-workers"."""
    (tmp_path / "telling").mkdir()
    (tmp_path / "telling/__init__.py").write_text(TELLING.format(choice=choice))
    log = execute(
        f"python -m tests.support.spawned {data}/lm --distributed-world-size 2 {TRAINING} {MASKED} "
        f"{FROZEN} --max-epoch 1 --num-workers 1 --user-dir {tmp_path}/telling "
        f"--save-dir {tmp_path}",
        cwd=ROOT,
    ).stdout
    assert ("in a forked worker" in log) == (not choice)

"""Masks and the order of batches change between epochs as they should, and repeatably."""

import re
import threading
from functools import partial

import pytest
from fairseq.trainer import Trainer

from tests.compat.test_recipe_repairs import without
from tests.support.commands import assert_same_weights, resumes_exactly, train
from tests.support.models import LANGUAGE_MODEL, MASKED_LM, WAV2VEC

# With no learning, a batch's loss says which batch it is.
FROZEN = "--lr 0 --max-epoch 2 --no-save --disable-validation"


def by_epoch(run):
    losses = run.column("loss")
    return losses[: len(losses) // 2], losses[len(losses) // 2 :]


def test_a_worker_masks_each_epoch_anew(data, tmp_path):
    fit = partial(train, data / "lm", tmp_path, model=MASKED_LM, user_dir=None)
    flags = f"--criterion masked_lm {FROZEN}"
    first, second = by_epoch(fit(f"{flags} --num-workers 1"))
    assert (first, second) == by_epoch(fit(flags))
    assert sorted(first) != sorted(second)


def test_masking_fails_without_the_repair(data, tmp_path):
    flags = f"--criterion masked_lm --num-workers 1 {FROZEN}"
    how = {"model": MASKED_LM, "user_dir": None, **without("stale-loader")}
    first, second = by_epoch(train(data / "lm", tmp_path, flags, **how))
    assert sorted(first) == sorted(second) != []


def test_batches_are_shuffled_after_the_curriculum(data, tmp_path):
    fit = partial(train, data, tmp_path, user_dir=None)
    shuffled = by_epoch(fit(FROZEN))
    first, second = by_epoch(fit(f"{FROZEN} --curriculum 1"))
    assert first != shuffled[0]
    assert first != second == shuffled[1]


@resumes_exactly
def test_a_run_resumes_with_the_masks_of_its_second_epoch(data, tmp_path):
    def fit(folder, **how):
        flags = "--criterion fused_masked_lm --num-workers 1 --save-interval-updates 6"
        return train(data / "lm", folder, f"{flags} --max-update 8", model=MASKED_LM, **how)

    fit(tmp_path, kill_at=6, check=False)
    assert_same_weights(fit(tmp_path).weights, fit(tmp_path / "unbroken").weights, tolerance=0)


def print_whether_kept():
    begin_epoch = Trainer.begin_epoch

    def telling(trainer, epoch):
        for batches in trainer.task.dataset_to_epoch_iter.values():
            print(f"kept: {batches.reuse_dataloader}")
        begin_epoch(trainer, epoch)

    Trainer.begin_epoch = telling


@pytest.mark.parametrize(
    ("folder", "model", "kept"),
    [
        ("lm", LANGUAGE_MODEL, True),
        ("audio", f"{WAV2VEC} --criterion wav2vec --infonce", True),
        ("lm", f"{MASKED_LM} --criterion masked_lm", False),
    ],
    ids=["text", "speech", "masks"],
)
def test_workers_are_kept_where_epochs_are_alike(data, tmp_path, folder, model, kept):
    """Starting them takes seconds, which a short epoch would feel."""
    how = {"model": model, "user_dir": None, "prelude": [print_whether_kept]}
    assert f"kept: {kept}" in train(data / folder, tmp_path, f"{FROZEN} --max-update 1", **how).log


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
        how.update(model=MASKED_LM, user_dir=None, prelude=[print_masking_threads])
        log = train(data / "lm", tmp_path, f"--criterion masked_lm {FROZEN}", **how).log
        return set(re.findall("masked in <(.*?)>", log))

    assert threads() == {"MainThread"} < threads(**without("racing-masks"))

"""A run that draws masks or crops resumes exactly, and still draws what stock's does."""

import shutil
from functools import partial

import numpy as np
import pytest

from tests.support.commands import (
    DECODER,
    ENCODER,
    assert_ranks_agree,
    assert_same_weights,
    resumes_exactly,
    train,
)
from tests.support.models import HUBERT, SPEECH, WAV2VEC
from tests.support.recognisers import NOISY

pytestmark = resumes_exactly

# Six clips, so an epoch is three updates. Every clip is cropped.
CROPPED = "--max-sample-size 7000 --batch-size 2 --lr 0.005 --encoder-layerdrop 0.3"
PRETRAINING = {
    "wav2vec": (WAV2VEC, f"{CROPPED} --criterion fused_wav2vec --infonce"),
    "hubert": (HUBERT, f"{CROPPED} --criterion fused_hubert --random-crop"),
}
DENOISING = (
    f"--task denoising --arch bart_base {ENCODER} {DECODER} --sample-break-mode eos "
    "--mask 0.3 --mask-length span-poisson --replace-length 1 --rotate 0.3"
)


def assert_resumes(fit, tmp_path, stop, end=8):
    """Both after a kill, and after a stop, which validates where an unbroken run does not."""
    often = f"--max-update {end} --save-interval-updates 2"
    unbroken = fit(tmp_path / "unbroken", often)
    if stop % 2:
        fit(tmp_path, f"{often} --max-update {stop}")
    else:
        fit(tmp_path, often, kill_at=stop, check=False)
    resumed = fit(tmp_path, often)
    assert resumed.column("num_updates") == [*range(stop + 1, end + 1)]
    assert_ranks_agree(resumed)
    assert_same_weights(resumed.weights, unbroken.weights, tolerance=0)


@pytest.mark.parametrize("stop", [1, 3, 4])
@pytest.mark.parametrize("workers", [0, 1, 2])
@pytest.mark.parametrize("kind", PRETRAINING)
@pytest.mark.sampled("wav2vec-2-4|hubert-0-1|wav2vec-1-3")
def test_pre_training(data, tmp_path, kind, workers, stop):
    model, flags = PRETRAINING[kind]

    def fit(folder, more, **how):
        more = f"{flags} --num-workers {workers} {more}"
        return train(data / "audio", folder, more, model=model, **how)

    assert_resumes(fit, tmp_path, stop)


def test_fine_tuning_in_fp16_on_two_ranks(data, recogniser, tmp_path):
    flags = f"{NOISY} --criterion fused_ctc --batch-size 1 --lr 1e-3 --fp16 --fp16-init-scale 1"

    def fit(folder, more, **how):
        how.update(model=recogniser("wav2vec"), ranks=2)
        return train(data / "audio", folder, f"{flags} {more}", **how)

    assert_resumes(fit, tmp_path, 4, end=6)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("task", ["specaugment", "denoising"])
@pytest.mark.sampled("specaugment-1|denoising-0")
def test_other_loaders_that_draw(data, tmp_path, task, workers):
    if task == "denoising":
        source, model = data / "lm", DENOISING
    else:
        source, model = shutil.copytree(data / "speech", tmp_path / "speech"), SPEECH
        with (source / "config.yaml").open("a") as config:
            config.write("transforms: {_train: [specaugment]}\n")
            config.write("specaugment: {freq_mask_N: 1, freq_mask_F: 4}\n")

    def fit(folder, more, **how):
        flags = f"--criterion fused_cross_entropy --num-workers {workers} {more}"
        return train(source, folder, flags, model=model, **how)

    assert_resumes(fit, tmp_path, 2, end=7)


def denoise(source, workers, folder, more, **how):
    flags = f"--criterion fused_cross_entropy --num-workers {workers} {more}"
    return train(source, folder, flags, model=DENOISING, **how)


def test_the_workers_of_a_later_epoch(data, tmp_path):
    assert_resumes(partial(denoise, data / "lm", 1), tmp_path, 4, end=7)


def test_a_worker_that_has_given_no_batch_yet(data, tmp_path):
    """Data in several folders gets new workers in each epoch, here of five updates."""
    assert_resumes(partial(denoise, f"{data}/lm:{data}/lm", 2), tmp_path, 6)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.sampled("2")
def test_the_streams_are_stocks(data, tmp_path, workers):
    model, flags = PRETRAINING["wav2vec"]
    flags += f" --max-update 7 --num-workers {workers} --save-interval-updates 2"
    fit = partial(train, data / "audio", model=model)
    ours = fit(tmp_path / "ours", flags)
    stock = fit(tmp_path, f"{flags.replace('fused_', '')} --data-buffer-size 0", user_dir=None)
    for tag in ("train_inner", "valid"):
        np.testing.assert_allclose(ours.column("loss", tag), stock.column("loss", tag), atol=2e-3)

"""Repairs for `--amp` and `--bf16`: each works with it, and fails in the known way without it."""

from functools import partial

import pytest
import torch
from fairseq import options

from fairseq_ext.compat import SWITCH
from tests.support import faults
from tests.support.commands import assert_same_weights, train

AMP = {"prelude": [faults.amp_on_cpu]}


def test_amp_takes_the_steps_of_fp32_with_sgd(data, tmp_path):
    fit = partial(train, data, tmp_path, user_dir=None, **AMP)
    flags = "--optimizer sgd --lr 0.3 --max-update 3 --no-save --disable-validation"
    exact = fit(flags).weights
    assert_same_weights(fit(f"{flags} --amp").weights, exact, tolerance=2e-3)
    with pytest.raises(AssertionError, match="not close"):
        stalled = fit(f"{flags} --amp", env={SWITCH: "amp-unscaling"})
        assert_same_weights(stalled.weights, exact, tolerance=2e-2)


@pytest.mark.parametrize(
    ("name", "repair"), [("fused_hubert", "amp-masking"), ("fused_wav2vec", "amp-index-put")]
)
def test_amp_masks_speech_and_trains_the_target_glu(job, tmp_path, name, repair):
    flags = "--amp --fp16-init-scale 1 --target-glu --max-update 1 --no-save --disable-validation"
    before, after = (job(name, tmp_path, f"{flags} --lr {lr}", **AMP).weights for lr in (0, 0.1))
    for key in ("mask_emb", "target_glu.0.weight", "target_glu.0.bias"):
        assert not torch.equal(before[key], after[key]), key
    failed = job(name, tmp_path, flags, env={SWITCH: repair}, check=False, **AMP)
    assert "Index put requires" in failed.log


def test_bf16_trains_without_a_tpu(data, tmp_path):
    fit = partial(train, data, tmp_path, "--bf16 --max-update 2 --no-save", user_dir=None)
    assert fit().column("num_updates") == [1, 2]
    assert "xla_device" in fit(env={SWITCH: "bf16-without-tpu"}, check=False).log


def test_a_tpu_that_is_asked_for_stays():
    words = ["data", "--arch", "lstm", "--bf16", "--tpu"]
    assert options.parse_args_and_arch(options.get_training_parser(), words).tpu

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


ADAM = "--amp --optimizer adam --lr 1e-3 --disable-validation --max-update"


def test_amp_says_that_it_acts_and_only_if_it_does(data, tmp_path):
    fit = partial(train, data, tmp_path, f"{ADAM} 2 --no-save", user_dir=None)
    assert fit(**AMP).log.count(f"{SWITCH}=amp-unscaling") == 1
    if not torch.cuda.is_available():  # fairseq's own scaler is then off
        assert SWITCH not in fit().log


@pytest.mark.parametrize(
    "flags", ["", "--clip-norm 0.01", "--optimizer nag", "--criterion fused_cross_entropy"]
)
@pytest.mark.sampled(r"\[\]")
def test_an_amp_run_that_began_without_the_repair_keeps_its_steps(data, tmp_path, flags):
    def fit(updates, more="", **how):
        return train(data, tmp_path, f"{ADAM} {updates} {flags} {more}", **AMP, **how)

    stock = {"env": {SWITCH: "amp-unscaling"}}
    fit(2, **stock)
    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    del state["extra_state"]["fairseq_ext_repairs"]  # the rest is as fairseq writes it
    torch.save(state, tmp_path / "checkpoint_last.pt")
    expected, resumed = fit(4, "--no-save", **stock), fit(4)
    assert_same_weights(resumed.weights, expected.weights, tolerance=0)
    assert resumed.log.count("amp-unscaling is left out") == 1
    assert "amp-unscaling changes" in fit(1, "--reset-optimizer --no-save").log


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

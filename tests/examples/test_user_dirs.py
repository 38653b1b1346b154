from argparse import Namespace

import pytest
from fairseq import utils

from tests.support.commands import (
    DECODER,
    ENCODER,
    ROOT,
    TRANSFORMER,
    assert_ranks_agree,
    assert_same_weights,
    run,
    train,
)
from tests.support.models import LSTM, MASKED_LM, assert_same_loss, build


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp --find-unused-parameters"])
def test_the_custom_criterion_on_two_ranks(data, tmp_path, backend):
    flags = "--criterion focal_translation --max-epoch 2 --no-save"
    plugin = {"user_dir": ROOT / "examples/custom_criterion"}
    single = train(data, tmp_path, f"{flags} --update-freq 2", **plugin)
    ranks = train(data, tmp_path, f"{flags} --ddp-backend {backend}", ranks=2, **plugin)
    assert_ranks_agree(ranks)
    assert_same_weights(ranks.weights, single.weights)
    for key in ("loss", "accuracy"):
        for tag in ("train_inner", "valid"):
            assert ranks.column(key, tag) == pytest.approx(single.column(key, tag), abs=1.1e-3)


@pytest.mark.parametrize(
    "model", [TRANSFORMER, LSTM, MASKED_LM], ids=["transformer", "lstm", "roberta"]
)
def test_the_custom_criterion_is_fused_and_right_on_any_model(data, model, caplog):
    caplog.set_level("INFO")
    utils.import_user_module(Namespace(user_dir=str(ROOT / "examples/custom_criterion")))
    _, network, criterion, sample = build(data, f"{model} --criterion focal_translation")
    loss, size, _ = criterion(network, sample)
    live = sample["target"] != 1
    p = network(**sample["net_input"])[0].softmax(-1).gather(-1, sample["target"][..., None])[live]
    assert size == live.sum() and "head is fused" in caplog.text
    assert_same_loss(loss, -((1 - p) ** 2 * p.log()).sum(), network)


def test_the_two_loss_model_learns_and_generates(data, tmp_path):
    plugin = ROOT / "examples/multi_loss"
    flags = "--criterion weighted_model_loss --loss-weights ce=1,kl=0.1 --max-epoch 4"
    model = f"--arch bottleneck_transformer {ENCODER} {DECODER}"
    trained = train(data, tmp_path, flags, model=model, user_dir=plugin)
    for key in ("loss_ce", "loss_kl"):
        assert trained.column(key, "train")[-1] < trained.column(key, "train")[0]
    options = f"{data} --path {tmp_path}/checkpoint_last.pt --user-dir {plugin} --max-len-b 3"
    assert run("generate", options).log.count("\nH-") == 4

import pytest

from tests.support.commands import (
    DECODER,
    ENCODER,
    ROOT,
    assert_ranks_agree,
    assert_same_weights,
    run,
    train,
)


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp --find-unused-parameters"])
def test_the_custom_criterion_on_two_ranks(data, tmp_path, backend):
    flags = "--criterion focal_translation --max-epoch 2 --no-save"
    plugin = {"user_dir": ROOT / "examples/custom_criterion"}
    single = train(data, tmp_path, f"{flags} --update-freq 2", **plugin)
    ranks = train(data, tmp_path, f"{flags} --ddp-backend {backend}", ranks=2, **plugin)
    assert_ranks_agree(ranks)
    assert_same_weights(ranks.weights, single.weights)
    for key in ("loss", "accuracy", "worst_nll"):
        for tag in ("train_inner", "valid"):
            assert ranks.column(key, tag) == pytest.approx(single.column(key, tag), abs=1.1e-3)


def test_the_two_loss_model_learns_and_generates(data, tmp_path):
    plugin = ROOT / "examples/multi_loss"
    flags = "--criterion weighted_model_loss --loss-weights ce=1,kl=0.1 --max-epoch 4"
    model = f"--arch bottleneck_transformer {ENCODER} {DECODER}"
    trained = train(data, tmp_path, flags, model=model, user_dir=plugin)
    for key in ("loss_ce", "loss_kl"):
        assert trained.column(key, "train")[-1] < trained.column(key, "train")[0]
    options = f"{data} --path {tmp_path}/checkpoint_last.pt --user-dir {plugin} --max-len-b 3"
    assert run("generate", options).log.count("\nH-") == 4

import pytest
import torch
import yaml

from fairseq_ext.criterions import TermWeights, read_names
from tests.support.commands import (
    ROOT,
    TRANSFORMER,
    assert_ranks_agree,
    assert_same_weights,
    run,
    train,
)
from tests.support.models import build

SCRIPTED = ROOT / "tests/support/scripted"
# Stock logs `sample_size` only on fairseq's main branch.
LEFT_OUT = ("tag", "wps", "ups", "wall", "train_wall", "sample_size")


def weighted(data, folder, flags, **how):
    flags = f"--criterion weighted_model_loss --lr 0.001 --max-epoch 2 --no-save {flags}"
    return train(data, folder, flags, model="--arch scripted", user_dir=SCRIPTED, **how)


def untimed(records):
    return [
        {k: v for k, v in record.items() if k not in LEFT_OUT and v is not None}
        for record in records
    ]


def assert_same_log(ours, theirs, tags=("train_inner", "train", "valid")):
    for tag in tags:
        assert ours.records(tag)
        for mine, other in zip(
            untimed(ours.records(tag)), untimed(theirs.records(tag)), strict=True
        ):
            assert mine == pytest.approx(other, abs=1.1e-3, rel=1e-5)


def with_hydra(data, folder, name, settings):
    config = {
        "common": {"user_dir": str(SCRIPTED), "log_format": "json", "log_interval": 1, "cpu": True},
        "task": {"_name": "translation", "data": str(data)},
        "model": {"_name": "scripted", "script": "steady"},
        "criterion": {"_name": name, **settings},
        "dataset": {"batch_size": 8, "num_workers": 0},
        "optimizer": {"_name": "nag"},
        "lr_scheduler": {"_name": "fixed"},
        "optimization": {"lr": [0.001], "max_epoch": 2},
        "checkpoint": {"no_save": True},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return run("hydra-train", f"--config-dir {folder} --config-name run")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_weights": {"main": 0.5, "rare": 2.0}, "log_keys": ["length", "pair", "absent"]},
        {"loss_weights": {"main": 0.5, "rare": 0.0}},
    ],
)
def test_changing_the_name_is_enough(data, tmp_path, settings):
    stock = with_hydra(data, tmp_path, "model", settings)
    ours = with_hydra(data, tmp_path, "weighted_model_loss", settings)
    assert_same_log(ours, stock)
    assert_same_weights(ours.weights, stock.weights)


def test_weights_and_ramps_on_the_command_line(data, tmp_path):
    frozen = "--lr 1e-30 --stop-min-lr 0 --update-freq 2 --max-epoch 1"
    plain = weighted(data, tmp_path, frozen)
    ramped = weighted(
        data, tmp_path, f"{frozen} --loss-weights main=0.5,rare=3 --loss-ramps rare=2"
    )
    for key, tag, factors in [
        ("loss_main", "train_inner", [0.5] * 3),
        ("loss_rare", "train_inner", [0, 1.5, 3]),
        ("loss_rare", "valid", [3]),
    ]:
        expected = [x * factor for x, factor in zip(plain.column(key, tag), factors, strict=True)]
        assert ramped.column(key, tag) == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_terms_and_keys_that_come_and_go(data, tmp_path, backend):
    flags = "--script sometimes --log-keys odd,even --batch-size 3"
    ranks = weighted(data, tmp_path, f"{flags} --ddp-backend {backend} --optimizer sgd", ranks=2)
    single = weighted(data, tmp_path, f"{flags} --update-freq 2 --optimizer sgd")
    assert_ranks_agree(ranks)
    assert_same_weights(ranks.weights, single.weights)
    assert_same_log(ranks, single, ["train_inner", "train"])
    assert set(ranks.column("odd")) - {None} == {3} and set(ranks.column("even")) - {None} == {8}
    for record in ranks.records("train") + ranks.records("valid"):
        assert record["loss_main"] + record["loss_rare"] == pytest.approx(record["loss"], abs=2e-3)


def test_a_non_finite_term_is_named(data, tmp_path):
    log = weighted(data, tmp_path, "--script nan", check=False).log
    assert "FloatingPointError: the loss 'rare' is nan; gradients" in log


@pytest.mark.parametrize(
    ("weights", "ramps", "message"),
    [
        ("ce=0,kl=0", None, "every weight in --loss-weights is 0"),
        ("ce=1,kl", None, "name=value pairs such as ce=1,kl=0.5, got 'kl'"),
        ("ce=1,ce=2", None, "gives 'ce' twice"),
        ("ce=one", None, "weight of 'ce' must be a finite number, got 'one'"),
        ({"ce": float("nan")}, None, "must be a finite number"),
        ("ce=1", "kl=5", "--loss-ramps names 'kl', which has no weight"),
        ("kl=1", "kl=9..3", "FIRST < LAST, got '9..3'"),
        ("ce=1", None, r"loss 'kl', which has no weight; add it to --loss-weights \(given: ce\)$"),
        ("ce=1,KL=2", None, "Is 'KL' a typo for it"),
    ],
)
def test_bad_weights_are_named(weights, ramps, message):
    with pytest.raises(ValueError, match=message):
        read = TermWeights(weights, ramps)
        read.check_others()
        read.weigh({"ce": torch.ones(()), "kl": torch.ones(())}, 0)


def test_a_weight_for_no_term_is_warned_about_once(caplog):
    weights = TermWeights("ce=1,kl=1,kll=2", None)
    for _ in range(2):
        weights.weigh({"ce": 1.0, "kl": 1.0}, 0)
    assert caplog.text.count("Is it a typo for 'kl'?") == 1


def test_spellings():
    assert read_names("a, b") == read_names("['a','b']") == read_names(["a", "b"]) == ["a", "b"]
    weights = TermWeights("{'kl': 2}", {"kl": "10..20"})
    assert [weights.at("kl", update) for update in (0, 10, 15, 20, 99)] == [0, 0, 1, 2, 2]


def test_the_keys_of_fairseqs_main_branch(data, tmp_path):
    settings = {"can_sum": False, "log_keys": ["correct", "count"]}
    record = with_hydra(data, tmp_path, "weighted_model_loss", settings).records()[0]
    assert (record["sample_size"], record["accuracy"]) == (8, 0.25)


def test_a_model_that_returns_logits_and_extra(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion weighted_model_loss")
    model.register_forward_hook(
        lambda _, __, out: (out[0], {"losses": {"all": out[0].sum()}, "sample_size": 7})
    )
    loss, size, _ = criterion(model, sample)
    assert (loss, size) == (model(**sample["net_input"])[0].sum(), 7)


def test_a_non_autoregressive_model_is_sent_to_its_own_criterion(data):
    flags = f"{TRANSFORMER} --task translation_lev --arch cmlm_transformer"
    _, model, criterion, sample = build(data, f"{flags} --criterion weighted_model_loss")
    with pytest.raises(ValueError, match="use --criterion fused_nat_loss"):
        criterion(model, sample)

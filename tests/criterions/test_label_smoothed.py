import copy

import pytest
import torch
from fairseq import checkpoint_utils, metrics

from tests.support.commands import (
    TRANSFORMER,
    USER_DIR,
    assert_same_weights,
    resumes_exactly,
    run,
    train,
)
from tests.support.models import FUSABLE, assert_same_loss, build

STOCK = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 --report-accuracy"
FUSED = STOCK.replace("label_smoothed", "fused_label_smoothed")
TIMINGS = {"wps", "ups", "wall", "train_wall"}


@pytest.mark.parametrize("model", FUSABLE)
@pytest.mark.parametrize("flags", ["", "--sentence-avg"])
def test_one_batch_equals_stock(data, model, flags, caplog):
    caplog.set_level("INFO")
    _, network, fused, sample = build(data, f"{FUSABLE[model]} {FUSED} {flags}")
    stock = build(data, f"{FUSABLE[model]} {STOCK} {flags}").criterion
    untouched = copy.deepcopy(sample)
    loss, size, log = fused(network, sample)
    expected, expected_size, expected_log = stock(network, sample)
    assert_same_loss(loss, expected, network)
    assert size == expected_size
    assert {k: float(v) for k, v in log.items()} == pytest.approx(
        {k: float(v) for k, v in expected_log.items()}
    )
    torch.testing.assert_close(sample, untouched)
    assert "head is fused" in caplog.text


def test_unreduced_loss_equals_stock(data):
    _, model, fused, sample = build(data, f"{TRANSFORMER} {FUSED}")
    stock = build(data, f"{TRANSFORMER} {STOCK}").criterion
    torch.testing.assert_close(
        fused(model, sample, reduce=False)[0], stock(model, sample, False)[0]
    )


def test_an_ignored_prefix_leaves_the_denominator(data):
    _, model, criterion, _ = build(data, f"{TRANSFORMER} {FUSED} --ignore-prefix-size 1")
    model.decoder.dictionary = range(4)
    model.decoder.output_projection.weight = torch.nn.Parameter(torch.zeros(4, 16))
    tokens = torch.tensor([[3, 0, 2], [0, 3, 2]])
    net_input = {"src_tokens": tokens, "src_lengths": torch.tensor([3, 3])}
    sample = {
        "net_input": {**net_input, "prev_output_tokens": tokens},
        "target": tokens,
        "ntokens": 6,
    }
    _, size, log = criterion(model, sample)
    with metrics.aggregate(new_root=True) as meters:
        criterion.reduce_metrics([log])
    assert (size, meters.get_smoothed_value("nll_loss")) == (4, 2.0)


def assert_same_log(fused, stock):
    for tag in ("train_inner", "train", "valid"):
        for ours, theirs in zip(fused.records(tag), stock.records(tag), strict=True):
            assert list(ours) == list(theirs)
            for key in ours.keys() - TIMINGS - {"tag"}:
                assert ours[key] == pytest.approx(theirs[key], abs=1.1e-3, rel=1e-3), key


@pytest.mark.fast
def test_thirty_updates_equal_stock(data, tmp_path):
    stock = train(data, tmp_path / "stock", f"{STOCK} --max-update 30", user_dir=None)
    fused = train(data, tmp_path / "fused", f"{FUSED} --max-update 30")
    assert_same_weights(fused.weights, stock.weights)
    assert len(fused.records()) == 30
    assert_same_log(fused, stock)


@resumes_exactly
def test_a_run_can_switch_and_keep_its_optimiser(data, tmp_path):
    unbroken = train(data, tmp_path / "unbroken", f"{STOCK} --max-update 12", user_dir=None)
    train(data, tmp_path, f"{STOCK} --max-update 3", user_dir=None)
    train(data, tmp_path, f"{FUSED} --max-update 8")
    back = train(data, tmp_path, f"{STOCK} --max-update 12", user_dir=None)
    assert back.column("num_updates") == [9, 10, 11, 12]
    assert_same_weights(back.weights, unbroken.weights)


def test_the_checkpoint_works_in_plain_fairseq(data, tmp_path):
    trained = train(data, tmp_path, f"{FUSED} --max-update 5")
    path = tmp_path / "checkpoint_last.pt"
    assert run("generate", f"{data} --path {path} --max-len-b 5 --cpu").log.count("\nH-") == 4
    assert checkpoint_utils.load_checkpoint_to_cpu(str(path))["criterion"] is None
    options = (
        "--task translation --cpu --batch-size 3 --required-batch-size-multiple 1 --log-format json"
    )
    for ranks in (1, 2):
        validated = run(
            "validate",
            f"{data} --path {path} --user-dir {USER_DIR} {options} --distributed-backend gloo",
            ranks=ranks,
        )
        for key in ("loss", "accuracy"):
            assert validated.column(key, "valid")[-1] == trained.column(key, "valid")[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label-smoothing 1.5", r"--label-smoothing must be in \[0, 1\], got 1.5"),
        ("--smooth-over rest", "--smooth-over must be one of others, all, got 'rest'"),
        ("--z-loss -1", "--z-loss must be finite and at least 0, got -1"),
        ("--ignore-prefix-size -1", "--ignore-prefix-size must be"),
    ],
)
def test_bad_flags_are_refused_when_the_criterion_is_built(data, flags, message):
    with pytest.raises(ValueError, match=message):
        build(data, f"{TRANSFORMER} {FUSED} {flags}")

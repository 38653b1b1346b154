"""Each drop-in for a stock criterion has its flags, its log and its numbers."""

import dataclasses
from functools import cache

import pytest
import torch
from fairseq import utils
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from torch.utils.flop_counter import FlopCounterMode

from fairseq_ext.compat.speech import examples_folder
from tests.criterions.test_label_smoothed import FUSED, STOCK, assert_same_log
from tests.support.commands import (
    DECODER,
    ENCODER,
    TRANSFORMER,
    assert_ranks_agree,
    assert_same_weights,
    resumes_exactly,
    train,
)
from tests.support.models import MASKED_LM, SPEECH, assert_same_loss, build, folder_for

SMOOTHED = "--label-smoothing 0.1"
DROP_INS = {
    "cross_entropy": TRANSFORMER,
    "masked_lm": MASKED_LM,
    "label_smoothed_cross_entropy_with_ctc": (
        f"{SPEECH} {SMOOTHED} --ctc-weight 0.3 --report-accuracy"
    ),
    "label_smoothed_cross_entropy_with_alignment": (
        f"--arch transformer_align {ENCODER} {DECODER} --alignment-layer 0 --load-alignments "
        f"{SMOOTHED} --alignment-lambda 0.5"
    ),
}


def fit(data, folder, name, flags, fused, **how):
    criterion = f"--criterion {'fused_' * fused}{name} --lr 0.02 {flags}"
    how = how if fused else {**how, "user_dir": None}
    return train(folder_for(data, DROP_INS[name]), folder, criterion, model=DROP_INS[name], **how)


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    @cache
    def run(name, ranks):
        folder = tmp_path_factory.mktemp("stock")
        return fit(data, folder, name, "--max-update 20 --no-save", False, ranks=ranks)

    return run


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("flags", ["", "--sentence-avg"])
def test_one_batch(data, name, flags, caplog):
    caplog.set_level("INFO")
    _, model, fused, sample = build(data, f"{DROP_INS[name]} --criterion fused_{name} {flags}")
    original = build(data, f"{DROP_INS[name]} --criterion {name} {flags}").criterion
    (loss, size, log), (expected, expected_size, expected_log) = (
        criterion(model, sample) for criterion in (fused, original)
    )
    assert_same_loss(loss, expected, model)
    assert size == expected_size and "head is fused" in caplog.text
    for key, value in expected_log.items():
        assert float(log[key]) == pytest.approx(float(value), rel=1e-5), key


@pytest.mark.parametrize("name", DROP_INS)
def test_the_unreduced_loss_is_stocks(data, name, monkeypatch):
    # Stock's joint CTC can add up no more than one sentence, and cannot log it.
    monkeypatch.setattr(utils, "item", lambda tensor: tensor)
    sentences = 1 if "ctc" in name else 5
    _, model, fused, sample = build(data, f"{DROP_INS[name]} --criterion fused_{name}", sentences)
    expected = build(data, f"{DROP_INS[name]} --criterion {name}").criterion(model, sample, False)[
        0
    ]
    loss = fused(model, sample, reduce=False)[0]
    assert loss.numel() > 1
    # Stock's masked_lm always sums.
    torch.testing.assert_close(loss.sum() if name == "masked_lm" else loss, expected)


def test_a_sentence_with_too_few_frames_has_no_ctc_loss(data):
    name = "label_smoothed_cross_entropy_with_ctc"
    _, model, fused, sample = build(data, f"{DROP_INS[name]} --criterion fused_{name}")
    sample["net_input"]["src_lengths"][-1] = 1
    expected = build(data, f"{DROP_INS[name]} --criterion {name}").criterion(model, sample)[0]
    assert expected.isfinite()
    assert_same_loss(fused(model, sample)[0], expected, model)


@pytest.mark.parametrize("name", DROP_INS)
def test_it_has_the_stock_flags_and_defaults(name):
    ours, theirs = (
        {field.name: field.default for field in dataclasses.fields(CRITERION_DATACLASS_REGISTRY[x])}
        for x in (f"fused_{name}", name)
    )
    assert theirs.items() - ours.items() <= {("_name", name), ("tpu", "${common.tpu}")}


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sampled("2-")
def test_twenty_updates_follow_stock(data, tmp_path, stock, name, ranks):
    fused = fit(data, tmp_path, name, "--max-update 20 --no-save", True, ranks=ranks)
    assert len(fused.records()) == 20 and "logits path" not in fused.log
    assert_ranks_agree(fused)
    assert_same_weights(fused.weights, stock(name, ranks).weights, tolerance=1e-4)
    assert_same_log(fused, stock(name, ranks))


@pytest.mark.parametrize("name", DROP_INS)
@resumes_exactly
@pytest.mark.sampled("masked_lm|ctc")
def test_it_takes_over_a_running_job(data, tmp_path, stock, name):
    fit(data, tmp_path, name, "--max-update 7", False)
    resumed = fit(data, tmp_path, name, "--max-update 20", True)
    assert resumed.column("num_updates")[0] == 8
    assert_same_weights(resumed.weights, stock(name, 1).weights, tolerance=1e-4)


def test_cross_entropy_logs_nll_loss_only_under_sentence_avg(data, tmp_path):
    fused, original = (
        fit(data, tmp_path, "cross_entropy", "--sentence-avg --max-update 3 --no-save", ours)
        for ours in (True, False)
    )
    assert all(fused.column("nll_loss"))
    assert_same_log(fused, original)


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (2, "--ddp-backend legacy_ddp")])
def test_translation_moe_which_calls_compute_loss(data, tmp_path, ranks, flags):
    plugin = tmp_path / "with_moe"
    plugin.mkdir()
    example = str(examples_folder() / "translation_moe")
    (plugin / "__init__.py").write_text(
        f"import sys, fairseq_ext\nsys.path.append({example!r})\nimport translation_moe_src\n"
    )
    flags = (
        f"--task translation_moe --method hMoEup --num-experts 2 --max-update 4 --no-save {flags}"
    )
    fused, original = (
        train(data, tmp_path, f"{criterion} {flags}", user_dir=plugin, ranks=ranks)
        for criterion in (FUSED, STOCK)
    )
    assert fused.column("loss") == original.column("loss") != []
    assert_same_weights(fused.weights, original.weights)


@pytest.mark.parametrize("name", ["cross_entropy", "label_smoothed_cross_entropy"])
def test_a_subclass_that_overrides_compute_loss_is_obeyed(data, name):
    task, model, fused, sample = build(data, f"{TRANSFORMER} --criterion fused_{name}")

    class Tripled(CRITERION_REGISTRY[f"fused_{name}"]):
        def compute_loss(self, *args, **kwargs):
            loss, nll = super().compute_loss(*args, **kwargs)
            return 3 * loss, nll

    assert_same_loss(Tripled(fused.cfg, task)(model, sample)[0], 3 * fused(model, sample)[0], model)


def test_compute_loss_follows_our_flags_or_refuses_them(data):
    _, model, fused, sample = build(data, f"{TRANSFORMER} {FUSED} --smooth-over all")
    output = model(**sample["net_input"])
    torch.testing.assert_close(
        fused.compute_loss(model, output, sample)[0], fused(model, sample)[0]
    )
    with pytest.raises(ValueError, match="--z-loss does not work with a task or a subclass"):
        build(data, f"{TRANSFORMER} {FUSED} --z-loss 1").criterion.compute_loss(
            model, output, sample
        )


@pytest.mark.parametrize("name", ["cross_entropy", "label_smoothed_cross_entropy"])
def test_compute_loss_refuses_terms(data, name):
    _, model, fused, sample = build(
        data, f"{TRANSFORMER} --criterion fused_{name} --loss-terms r3f"
    )
    with pytest.raises(ValueError, match="--loss-terms does not work with a task or a subclass"):
        fused.compute_loss(model, model(**sample["net_input"]), sample)


@pytest.mark.parametrize("name", DROP_INS)
def test_its_products_can_be_counted(data, name, caplog):
    """The counter's hooks watch the logits, which are then built for that batch alone."""
    caplog.set_level("INFO")
    flops = []
    for prefix in ("", "fused_"):
        _, model, criterion, sample = build(data, f"{DROP_INS[name]} --criterion {prefix}{name}")
        with FlopCounterMode(display=False) as counter:
            criterion(model, sample)[0].backward()
        flops.append(counter.get_total_flops())
    criterion(model, sample)
    assert flops[0] == flops[1] and "head is fused" in caplog.text

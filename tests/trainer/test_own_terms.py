"""A user's terms in fairseq's own commands, and each term's part of the gradient."""

import copy
from functools import cache, partial

import pytest
from fairseq import metrics
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer

from tests.criterions.test_own_terms import FUSED, OWN_TERMS, own_terms
from tests.criterions.test_ranks import assert_same_run
from tests.criterions.test_terms import flat_gradient
from tests.support.commands import (
    TRAINING,
    TRANSFORMER,
    assert_same_weights,
    execute,
    run,
    train,
)
from tests.support.models import SPEECH, build, parsed
from tests.support.references import symmetric, token_losses

TERMS = "--loss-terms r3f,distill,margin,probe --eps 1 --margin-size 2 --loss-ramps margin=4"
NORMS = [f"gnorm_{x}" for x in ("likelihood", "r3f", "distill", "margin", "probe")]


@pytest.fixture(scope="module")
def fit(data, teacher, tmp_path_factory):
    @cache
    def fit(flags, ranks=1):
        flags = f"{FUSED} {TERMS} --teacher-path {teacher} --optimizer sgd --lr 0.01 {flags}"
        flags += " --max-update 6 --no-save --disable-validation"
        return train(data, tmp_path_factory.mktemp("run"), flags, user_dir=OWN_TERMS, ranks=ranks)

    return fit


@pytest.mark.parametrize(
    "flags",
    [
        "--ddp-backend legacy_ddp",
        "--ddp-backend pytorch_ddp",
        "--ddp-backend pytorch_ddp --checkpoint-activations",
    ],
)
def test_two_ranks_equal_one_process(fit, flags):
    ranks = fit(f"--term-gradients-every 1 {flags}", ranks=2)
    alone = fit("--term-gradients-every 1 --update-freq 2")
    assert_same_run(ranks, alone)
    for key in [*NORMS, "loss_margin", "loss_probe"]:
        assert any(ranks.column(key))
        assert ranks.column(key) == pytest.approx(alone.column(key), rel=2e-3, abs=1.1e-3)


@pytest.mark.parametrize("flags", ["", "--checkpoint-activations"])
def test_the_norms_change_no_update_and_come_only_when_due(fit, flags):
    flags += " --dropout 0.2 --update-freq 2"
    measured, plain = fit(f"{flags} --term-gradients-every 3"), fit(flags)
    assert_same_weights(measured.weights, plain.weights, tolerance=0)
    assert measured.column("gnorm") == plain.column("gnorm")
    assert [all(key in record for key in NORMS) for record in measured.records()] == [0, 0, 1] * 2
    assert [any(key in record for key in NORMS) for record in measured.records()] == [0, 0, 1] * 2


@pytest.mark.parametrize("precision", ["--fp16", "--memory-efficient-fp16"])
@pytest.mark.sampled("--fp16")
def test_the_norms_are_free_of_the_loss_scale(fit, precision):
    flags = "--term-gradients-every 1 --update-freq 2"
    # The scale grows at every update.
    half = fit(f"{flags} {precision} --fp16-init-scale 2 --fp16-scale-window 1")
    for key in NORMS:
        assert half.column(key)[:3] == pytest.approx(fit(flags).column(key)[:3], rel=0.03)


def first_update(data, flags, halves=1):
    flags = f"{flags} {TRAINING} --term-gradients-every 1"
    task, model, criterion, sample = build(data, flags)
    cfg = convert_namespace_to_omegaconf(copy.deepcopy(parsed(data, flags)))
    cfg.distributed_training.distributed_world_size, before = 1, copy.deepcopy(model)
    with metrics.aggregate(new_root=True) as meters:
        Trainer(cfg, task, model, criterion).train_step([sample] * halves)
    return {key: x.avg for key, x in meters.items() if key.startswith("gnorm")}, before, sample


def test_each_norm_is_that_of_its_terms_gradient(data):
    terms = "--loss-terms rdrop,confidence --loss-weights confidence=0.5 --corpus-weights train=3"
    norms, model, sample = first_update(data, f"{TRANSFORMER} {FUSED} {terms}", halves=2)
    live = sample["target"] != 1
    formulas = {
        "gnorm_likelihood": lambda z: 2 * token_losses(z, sample["target"], ignore=1),
        "gnorm_confidence": lambda z: 0.5 * own_terms.of_logits(z),
        "gnorm_rdrop": lambda z: symmetric(z, z),
    }
    parts = list(formulas.values())
    formulas["gnorm"] = lambda z: sum(f(z) for f in parts)
    for key, formula in formulas.items():
        loss = 3 * formula(model(**sample["net_input"])[0])[live].sum() / live.sum()
        assert float(norms[key]) == pytest.approx(flat_gradient(loss, model).norm(), 1e-4, 1e-6)


@pytest.mark.parametrize("kind", ["ctc", "joint"])
def test_the_likelihoods_norm_leaves_the_lower_layers_out(data, recogniser, kind):
    flags = f"{SPEECH} --encoder-layers 2 {FUSED}_with_ctc"
    flags = f"{recogniser('wav2vec', 'big')} --criterion fused_ctc" if kind == "ctc" else flags
    update = partial(first_update, data)
    whole = update(f"{flags} --loss-terms inter_ctc --inter-ctc-weight 1")[0]
    mixed = update(f"{flags} --loss-terms inter_ctc --inter-ctc-weight 0.25")[0]
    plain = update(f"{flags} --ctc-weight 0.75" if kind == "joint" else flags)[0]
    share = 1 if kind == "joint" else 0.75
    assert mixed["gnorm_likelihood"] == pytest.approx(share * float(plain["gnorm"]), rel=1e-4)
    assert mixed["gnorm_inter_ctc"] == pytest.approx(whole["gnorm_inter_ctc"] / 4, rel=1e-4)


def test_the_norms_of_a_models_losses_that_differ_between_ranks(job, tmp_path):
    flags = "--script sometimes --batch-size 3 --optimizer sgd --term-gradients-every 1 --no-save"
    fit = partial(job, "weighted_model_loss", tmp_path)
    ranks, alone = (
        fit(f"{flags} --max-epoch 1", ranks=2),
        fit(f"{flags} --max-epoch 1 --update-freq 2"),
    )
    for key in ("gnorm_main", "gnorm_rare"):
        assert any(ranks.column(key))
        assert ranks.column(key) == pytest.approx(alone.column(key), abs=1.1e-3)
    assert not any(ranks.column("gnorm_likelihood"))


def test_the_norms_are_refused_where_they_cannot_be_right(data, tmp_path):
    flags = f"{FUSED} --term-gradients-every 5 --use-bmuf --max-update 1"
    log = train(data, tmp_path, flags, check=False, ranks=2).log
    assert "--term-gradients-every does not work with --use-bmuf" in log


def test_a_weight_for_a_term_that_is_not_named_is_refused(data, tmp_path):
    log = train(data, tmp_path, f"{FUSED} --loss-weights r3f=2 --max-update 1", check=False).log
    assert "--loss-weights would do nothing, since r3f is not in --loss-terms" in log


def test_a_fresh_process_then_validation(data, tmp_path):
    flags = "--criterion own_power --power 1.5 --loss-terms margin --margin-size 3 --max-update 2"
    command = f"fairseq-train {data} --user-dir {OWN_TERMS} {TRAINING} {TRANSFORMER} {flags}"
    log = execute(f"{command} --save-dir {tmp_path} --distributed-world-size 1").stdout
    assert "margin (margin_size 3.0)" in log and '"loss_margin"' in log and "is fused" in log
    options = f"{data} --path {tmp_path}/checkpoint_last.pt --user-dir {OWN_TERMS} --cpu"
    assert "nll_loss" in run("validate", options).log

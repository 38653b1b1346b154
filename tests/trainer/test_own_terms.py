"""A user's terms in fairseq's own commands, and each term's part of the gradient."""

import copy
from functools import cache, partial

import pytest
import torch
from fairseq import metrics
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.trainer import Trainer

from tests.criterions.test_own_terms import FUSED, OWN_TERMS, own_terms
from tests.criterions.test_ranks import assert_same_run
from tests.criterions.test_terms import flat_gradient
from tests.support import faults
from tests.support.commands import (
    NO_CASE,
    TRAINING,
    TRANSFORMER,
    assert_same_weights,
    execute,
    resumes_exactly,
    run,
    train,
)
from tests.support.models import MULTILINGUAL, SPEECH, build, parsed
from tests.support.references import symmetric, token_losses
from tests.trainer import test_ranks_together as together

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
        "--ddp-backend legacy_ddp --checkpoint-activations",
    ],
)
def test_two_ranks_equal_one_process(fit, flags):
    ranks = fit(f"--term-gradients-every 1 {flags}", ranks=2)
    alone = fit("--term-gradients-every 1 --update-freq 2")
    assert_same_run(ranks, alone)
    for key in [*NORMS, "loss_margin", "loss_probe"]:
        assert any(ranks.column(key))
        assert ranks.column(key) == pytest.approx(alone.column(key), rel=2e-3, abs=1.1e-3)


def test_checkpointed_layers_under_torchs_ddp(fit):
    flags = "--term-gradients-every 1 --loss-terms r3f,distill,margin"
    ranks = fit(f"{flags} --ddp-backend pytorch_ddp --checkpoint-activations", ranks=2)
    alone = fit(f"{flags} --update-freq 2")
    assert_same_run(ranks, alone)
    for key in NORMS[:-1]:
        assert ranks.column(key) == pytest.approx(alone.column(key), rel=2e-3, abs=1.1e-3)


@pytest.mark.parametrize("flags", ["", "--checkpoint-activations"])
def test_the_norms_change_no_update_and_come_only_when_due(fit, flags):
    flags += " --dropout 0.2 --update-freq 2"
    measured, plain = fit(f"{flags} --term-gradients-every 3"), fit(flags)
    assert_same_weights(measured.weights, plain.weights, tolerance=0)
    assert measured.column("gnorm") == plain.column("gnorm")
    assert [all(key in record for key in NORMS) for record in measured.records()] == [0, 0, 1] * 2
    assert [any(key in record for key in NORMS) for record in measured.records()] == [0, 0, 1] * 2


def test_the_norms_are_free_of_the_loss_scale(fit):
    flags = "--term-gradients-every 1 --update-freq 2"
    # The scale grows at every update.
    half = fit(f"{flags} --fp16 --fp16-init-scale 2 --fp16-scale-window 1")
    for key in NORMS:
        assert half.column(key)[:3] == pytest.approx(fit(flags).column(key)[:3], rel=0.03)


@pytest.mark.parametrize("precision", together.PRECISIONS)
@pytest.mark.sampled("fp16|amp")
def test_a_lone_likelihood_has_the_whole_norm_through_every_fault(data, tmp_path, precision):
    plan = together.OUT_OF_MEMORY["legacy_ddp"] + together.OVERFLOWS * (precision != "fp32")
    flags = f"{together.FLAGS} {together.PRECISIONS[precision]} --ddp-backend legacy_ddp --no-save"
    flags += " --loss-terms none --term-gradients-every 1 --fp16-init-scale 16384"
    prelude = [faults.amp_on_cpu, partial(faults.misfortunes, plan)]
    result = train(data, tmp_path, flags, prelude=prelude, ranks=2)
    assert "OOM" in result.log and len(result.records()) == 7
    assert ("overflow" in result.log) == (precision != "fp32")
    # A planted overflow strikes the first backward pass alone, which is the likelihood's.
    measured = [x for x in result.records() if "gnorm_likelihood" in x]
    assert len(measured) >= 5
    for record in measured:
        assert record["gnorm_likelihood"] == pytest.approx(record["gnorm"], rel=0.01)


def first_update(data, flags, halves=1):
    flags = f"{flags} {TRAINING} --term-gradients-every 1"
    task, model, criterion, sample = build(data, flags)
    cfg = convert_namespace_to_omegaconf(copy.deepcopy(parsed(data, flags)))
    cfg.distributed_training.distributed_world_size, before = 1, build(data, flags).model
    with metrics.aggregate(new_root=True) as meters:
        Trainer(cfg, task, model, criterion).train_step([sample] * halves)
    return (
        {key: float(x.avg) for key, x in meters.items() if key.startswith("gnorm")},
        before,
        sample,
    )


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
        assert float(norms[key]) == pytest.approx(
            flat_gradient(loss, model).norm().item(), 1e-4, 1e-6
        )


@pytest.mark.parametrize("kind", ["ctc", "joint"])
def test_the_likelihoods_norm_leaves_the_lower_layers_out(data, recogniser, kind):
    flags = f"{SPEECH} --encoder-layers 2 {FUSED}_with_ctc"
    flags = f"{recogniser('wav2vec', 'big')} --criterion fused_ctc" if kind == "ctc" else flags
    update = partial(first_update, data)
    whole = update(f"{flags} --loss-terms inter_ctc --inter-ctc-weight 1")[0]
    mixed = update(f"{flags} --loss-terms inter_ctc --inter-ctc-weight 0.25")[0]
    flags += " --loss-terms none"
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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--loss-terms none --use-bmuf", "--use-bmuf"),
        ("--loss-terms probe --checkpoint-activations", "a term that has weights"),
    ],
)
def test_the_norms_are_refused_where_they_cannot_be_right(data, tmp_path, flags, cause):
    flags += f" {FUSED} --term-gradients-every 5 --max-update 1"
    log = train(data, tmp_path, flags, check=False, ranks=2, user_dir=OWN_TERMS).log
    assert f"--term-gradients-every does not work with {cause}" in log


def test_a_weight_for_a_term_that_is_not_named_is_refused(data, tmp_path):
    log = train(data, tmp_path, f"{FUSED} --loss-weights r3f=2 --max-update 1", check=False).log
    assert "--loss-weights would do nothing, since r3f is not in --loss-terms" in log


@pytest.mark.sampled(NO_CASE)
def test_a_fresh_process_then_validation(data, tmp_path):
    flags = "--criterion own_power --power 1.5 --loss-terms margin --margin-size 3 --max-update 2"
    command = f"fairseq-train {data} --user-dir {OWN_TERMS} {TRAINING} {TRANSFORMER} {flags}"
    log = execute(f"{command} --save-dir {tmp_path} --distributed-world-size 1").stdout
    assert "margin (margin_size 3.0," in log and '"loss_margin"' in log and "is fused" in log
    options = f"{data} --task translation --batch-size 8 --user-dir {OWN_TERMS} --cpu"
    options += f" --path {tmp_path}/checkpoint_last.pt"
    assert "nll_loss" in run("validate", options).log


@pytest.mark.parametrize("name", ["fused_label_smoothed_cross_entropy", "own_power"])
@pytest.mark.sampled(NO_CASE)
def test_under_hydra_in_a_fresh_process(data, tmp_path, name):
    command = (
        f"fairseq-hydra-train "
        f"--config-name fused_label_smoothed_cross_entropy task.data={data} "
        f"common.user_dir={OWN_TERMS} criterion._name={name} optimization.max_update=1 "
        "checkpoint.no_save=true +criterion.loss_terms=[margin] +criterion.margin_size=3 "
        "+criterion.loss_weights.margin=0.5 +criterion.term_gradients_every=1"
    )
    log = execute(command, cwd=tmp_path).stdout
    assert "(margin_size 3.0, margin_cap None), with margin=0.5" in log and "gnorm_margin" in log


def test_the_norms_where_a_task_calls_the_criterion_for_each_pair(data, tmp_path):
    flags = f"{FUSED} --loss-terms states --loss-weights states=1e-6 --term-gradients-every 1"
    how = {"model": MULTILINGUAL["multilingual_translation"], "user_dir": OWN_TERMS, "ranks": 2}
    result = train(data / "multi", tmp_path, f"{flags} --max-update 3 --no-save", **how)
    assert result.column("gnorm_likelihood") == pytest.approx(result.column("gnorm"), rel=2e-3)
    assert all(0 < norm < 1e-4 for norm in result.column("gnorm_states"))


def test_a_checkpointed_batch_norm_is_not_updated_by_the_norms(data):
    def running_mean(every):
        flags = f"{TRANSFORMER} {FUSED} {TRAINING} --loss-terms none"
        flags += f" --term-gradients-every {every}"
        task, model, criterion, sample = build(data, flags)
        model.norm = norm = checkpoint_wrapper(torch.nn.BatchNorm1d(16))
        model.decoder.layers[0].fc2.register_forward_hook(lambda *x: norm(x[2].mT).mT)
        cfg = convert_namespace_to_omegaconf(copy.deepcopy(parsed(data, flags)))
        cfg.distributed_training.distributed_world_size = 1
        with metrics.aggregate(new_root=True):
            Trainer(cfg, task, model, criterion).train_step([sample])
        return norm.running_mean

    assert torch.equal(running_mean(0), running_mean(1)) and running_mean(0).any()


@resumes_exactly
def test_a_term_with_weights_of_its_own_resumes(data, tmp_path):
    flags = (
        f"{FUSED} --loss-terms probe --loss-ramps probe=5 --save-interval-updates 1 --max-update"
    )
    whole = train(data, tmp_path / "whole", f"{flags} 4", user_dir=OWN_TERMS)
    for updates in (2, 4):
        resumed = train(data, tmp_path / "resumed", f"{flags} {updates}", user_dir=OWN_TERMS)
    assert_same_weights(resumed.weights, whole.weights, tolerance=0)

"""Terms on someone else's criterion, against our drop-in and against formulas."""

import copy
import importlib
import logging
import pickle
from argparse import Namespace
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from fairseq import metrics, utils
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.optim.lr_scheduler import LegacyFairseqLRScheduler, register_lr_scheduler

from fairseq_ext.adapters.trainer import names_a_collective
from tests.criterions.test_fused_names import under_another_name
from tests.criterions.test_own_terms import own_terms
from tests.support.commands import ROOT, TRANSFORMER, train
from tests.support.models import CMLM, LANGUAGE_MODEL, MASKED_LM, assert_same_loss, build
from tests.support.references import Operations

DROP_IN = "--criterion fused_label_smoothed_cross_entropy"
SMOOTHED = f"{TRANSFORMER} --label-smoothing 0.1"


@pytest.fixture(autouse=True)
def registered():
    importlib.import_module("tests.support.unedited")
    if "stock_masked_lm" not in CRITERION_REGISTRY:
        under_another_name()


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    train(data, folder, "--max-update 3 --disable-validation --seed 7")
    return folder / "checkpoint_last.pt"


def outcome(data, flags, alter=lambda *_: None):
    task, model, criterion, sample = build(data, flags)
    alter(model, criterion)
    if "translation_lev" in flags:
        sample["prev_target"] = task.inject_noise(sample["target"])
    loss, size, log = criterion(model, sample)
    with metrics.aggregate(new_root=True) as meters:
        task.reduce_metrics([log], criterion)
    shown = {key: x for key, x in meters.get_smoothed_values().items() if key != "wps"}
    (loss / size).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return (loss / size).detach(), gradients, shown


def assert_same_outcome(ours, theirs):
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=1e-5)
    assert ours[2] == pytest.approx(theirs[2], rel=1e-3, abs=2e-3)


def with_losses(model, _):
    model.get_losses = lambda output, sample: {
        "small": output[1]["inner_states"][-1].square().sum()
    }


TERMS = {
    "r3f": "r3f --eps 50%",
    "lambda": "r3f --eps 0.3 --r3f-lambda 2 --r3f-include-padding --loss-weights r3f=3",
    "sentences": "r3f --sentence-avg --r3f-lambda 2",
    "rdrop": "r3f,rdrop --eps 50% --rdrop-alpha 3",
    "distill": "distill --teacher-path {} --distill-temperature 2",
    "model": "model --loss-weights small=0.1",
    "own": "confidence,states,decoded,probe,everything --teacher-path {} --log-terms margin",
    "mrt": "mrt --mrt-samples 2",
}


@pytest.mark.parametrize(
    ("name", "terms"), [*product(["unedited", "by_hand"], TERMS), ("careless", "r3f")]
)
def test_stocks_label_smoothing_gives_the_drop_ins_numbers(data, teacher, name, terms):
    flags = f"{SMOOTHED} --loss-terms {TERMS[terms].format(teacher)}"
    alter = with_losses if terms == "model" else lambda *_: None
    ours, theirs = (
        outcome(data, f"{flags} {x}", alter) for x in (f"--criterion fused_{name}", DROP_IN)
    )
    assert_same_outcome(ours, theirs)
    assert any(key.startswith("loss_") for key in ours[2])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("masked_lm", MASKED_LM),
        ("cross_entropy", LANGUAGE_MODEL),
    ],
)
def test_other_models(data, name, flags):
    flags += " --loss-terms r3f --eps 50% --criterion"
    ours, theirs = (outcome(data, f"{flags} {x}") for x in (f"fused_stock_{name}", f"fused_{name}"))
    theirs[2].pop("nll_loss"), theirs[2].pop("ppl"), ours[2].pop("ppl")
    assert_same_outcome(ours, theirs)


def test_a_prefix_is_left_out_of_the_terms_too(data):
    flags = f"{SMOOTHED} --ignore-prefix-size 1 --loss-terms r3f,confidence"
    ours, theirs = (build(data, f"{flags} {x}") for x in ("--criterion fused_unedited", DROP_IN))
    losses = (x.criterion(ours.model, ours.sample)[0] for x in (ours, theirs))
    assert_same_loss(*losses, ours.model)


def test_terms_are_means_beside_a_loss_that_is_a_mean(data):
    flags = f"{SMOOTHED} --loss-terms r3f,confidence --eps 50% --criterion fused_"
    assert_same_outcome(*(outcome(data, flags + x) for x in ("averaging", "unedited")))


def test_a_non_autoregressive_model_gets_terms_where_it_is_scored(data):
    task, model, criterion, sample = build(
        data, f"{CMLM} --criterion fused_nat_loss --loss-terms confidence"
    )
    sample["prev_target"] = task.inject_noise(sample["target"])
    inputs = [sample["net_input"][x] for x in ("src_tokens", "src_lengths")]
    words = model(*inputs, sample["prev_target"], sample["target"])["word_ins"]
    stock = build(data, f"{CMLM} --criterion nat_loss").criterion(model, sample)[0]
    expected = stock + own_terms.of_logits(words["out"][words["mask"]]).mean()
    assert_same_loss(criterion(model, sample)[0], expected, model)


def test_both_views_keep_their_dropout_and_no_logits_are_made(data):
    flags = f"{SMOOTHED} --dropout 0.3 --criterion fused_unedited --loss-terms rdrop"
    _, model, criterion, sample = build(data, flags)
    stock = build(data, f"{SMOOTHED} --criterion unedited").criterion
    torch.manual_seed(3)
    outputs = [model(**sample["net_input"]) for _ in range(2)]
    p, q = (x[0][sample["target"] != 1].log_softmax(-1) for x in outputs)
    expected = sum(stock.compute_loss(model, x, sample)[0] for x in outputs)
    expected = expected + ((p.exp() - q.exp()) * (p - q)).sum() / 2
    torch.manual_seed(3)
    assert_same_loss(criterion(model, sample)[0], expected, model)

    criterion = build(data, flags).criterion
    model.decoder.output_projection = torch.nn.Linear(16, 5000)
    inputs = {key: x.repeat_interleave(128, 0) for key, x in sample["net_input"].items()}
    tokens, target = 128 * sample["ntokens"], sample["target"].repeat_interleave(128, 0)
    with Operations() as operations:
        criterion(model, {"net_input": inputs, "target": target, "ntokens": tokens})[0].backward()
    assert operations.largest <= tokens * 5000 / 4


def test_a_view_that_is_not_scored_stops_at_the_head(data):
    _, model, criterion, sample = build(
        data, f"{SMOOTHED} --criterion fused_unedited --loss-terms r3f"
    )
    passes, losses, compute = [], [], criterion.compute_loss
    model.encoder.register_forward_hook(lambda *_: passes.append(1))
    criterion.compute_loss = lambda *x, **how: (compute(*x, **how), losses.append(1))[0]
    criterion(model, sample)
    assert (len(passes), len(losses)) == (2, 1)
    criterion(model.eval(), sample)
    assert (len(passes), len(losses)) == (3, 2)


def second_head(model):
    other = torch.nn.Linear(16, len(model.decoder.dictionary))

    def add(_, __, output):
        return output[0], {"aux": other(output[1]["inner_states"][0].transpose(0, 1))}

    model.decoder.register_forward_hook(add)


def test_of_two_heads_that_which_the_criterion_normalises_is_the_targets(data):
    flags = f"{SMOOTHED} --loss-terms confidence"
    ours, theirs = (
        outcome(data, f"{flags} {x}", lambda model, _: second_head(model))
        for x in ("--criterion fused_unedited", DROP_IN)
    )
    assert_same_outcome(ours, theirs)


def test_a_hook_that_changes_the_models_output_changes_the_head(data):
    def halve(model, _):
        model.decoder.register_forward_hook(lambda _, __, output: (output[0] / 2, output[1]))

    flags = f"{SMOOTHED} --loss-terms confidence"
    both = (outcome(data, f"{flags} {x}", halve) for x in ("--criterion fused_by_hand", DROP_IN))
    assert_same_outcome(*both)


def test_a_head_that_cannot_be_told_is_refused_until_it_is_declared(data):
    flags = f"{SMOOTHED} --loss-terms r3f,confidence --eps 50%"
    _, model, criterion, sample = build(data, f"{flags} --criterion fused_by_hand")
    second_head(model)
    with pytest.raises(ValueError, match=r"output\[0\] and output\[1\]\['aux'\].*fused_head"):
        criterion(model, dict(sample, net_input=dict(sample["net_input"])))

    def fused_head(**net_input):
        weight = model.decoder.output_projection.weight
        return model(**net_input, features_only=True)[0], weight, None

    model.fused_head = fused_head
    expected = build(data, f"{flags} {DROP_IN}").criterion(model, sample)[0]
    assert_same_loss(criterion(model, sample)[0], expected, model)


def with_forward(data, flags, forward):
    """A job whose criterion has that method, and the loss that it has without us."""
    setup = build(data, f"{TRANSFORMER} {flags} --criterion fused_unedited")
    wrapped = vars(setup.criterion)["forward"]
    vars(setup.criterion)["forward"] = partial(wrapped.func, wrapped.args[0], forward)
    return setup


def summed(model, inputs, target):
    logits = model(**inputs)[0]
    return F.cross_entropy(logits.mT, target, ignore_index=1, reduction="sum")


def shuffled(model, sample):
    order = torch.randperm(len(sample["target"]))
    inputs = {key: x[order] for key, x in sample["net_input"].items()}
    return summed(model, inputs, sample["target"][order])


def dropping_words(model, sample):
    tokens = sample["net_input"]["prev_output_tokens"]
    tokens.masked_fill_((torch.rand(tokens.shape) < 0.5) & (tokens > 3), 3)
    return summed(model, sample["net_input"], sample["target"])


def beside_other_passes(model, sample):
    inputs = sample["net_input"]
    with torch.no_grad():
        model(**inputs)
    other = summed(
        model, {**inputs, "src_tokens": inputs["src_tokens"].roll(1, 0)}, sample["target"]
    )
    return other + summed(model, {key: x.clone() for key, x in inputs.items()}, sample["target"])


@pytest.mark.parametrize("loss", [shuffled, dropping_words, beside_other_passes])
def test_terms_see_the_batch_as_it_was_given(data, teacher, caplog, loss):
    caplog.set_level(logging.INFO)
    flags = f"--loss-terms r3f,margin,everything --eps 50% --teacher-path {teacher}"
    _, model, criterion, sample = with_forward(
        data, flags, lambda model, batch: (loss(model, batch), batch["ntokens"], {})
    )
    drop_in = build(data, f"{TRANSFORMER} {flags} {DROP_IN}").criterion
    torch.manual_seed(5)
    terms = drop_in(model, sample)[0] - summed(model, sample["net_input"], sample["target"])
    torch.manual_seed(5)
    expected = loss(model, copy.deepcopy(sample)) + terms
    torch.manual_seed(5)
    assert_same_loss(criterion(model, copy.deepcopy(sample))[0], expected, model, tolerance=1e-3)
    assert ("the terms take their own pass" in caplog.text) == (loss is not beside_other_passes)


def test_flat_scores_are_refused_and_a_doubled_batch_can_be_declared(data):
    def doubled(model, batch):
        inputs = {key: torch.cat([x, x]) for key, x in batch["net_input"].items()}
        return summed(model, inputs, torch.cat([batch["target"]] * 2)) / 2, batch["ntokens"], {}

    def flat(model, batch):
        model.register_forward_hook(lambda *x: (x[2][0].transpose(0, 1).flatten(0, 1), None))
        logits = model(**batch["net_input"])[0]
        return F.cross_entropy(logits, batch["target"].T.flatten()), 1, {}

    for forward in (flat, doubled):
        _, model, criterion, sample = with_forward(data, "--loss-terms r3f --eps 50%", forward)
        with pytest.raises(ValueError, match=r"no scores of shape.*fused_head"):
            criterion(model, sample)
    weight = model.decoder.output_projection.weight
    model.fused_head = lambda **inputs: (model(**inputs, features_only=True)[0], weight, None)
    drop_in = build(data, f"{TRANSFORMER} --loss-terms r3f --eps 50% {DROP_IN}").criterion
    assert_same_loss(criterion(model, sample)[0], drop_in(model, sample)[0], model)


def test_the_log_may_have_another_sample_size_and_counters_advance_once(data):
    def forward(model, batch):
        criterion.calls = getattr(criterion, "calls", 0) + 1
        loss, size = summed(model, batch["net_input"], batch["target"]), batch["ntokens"]
        return loss / size, 1, {"loss": loss.data, "sample_size": size}

    _, model, criterion, sample = with_forward(data, "--loss-terms r3f --eps 50%", forward)
    criterion(model, sample)
    loss, _, log = criterion(model, sample)
    torch.testing.assert_close(log["loss"] / log["sample_size"], loss)
    assert criterion.calls == 2


def test_sentence_avg_is_read_from_the_job_if_the_criterion_follows_it(data):
    flags = f"{TRANSFORMER} --sentence-avg --loss-terms confidence --criterion fused_two_passes"
    for size in (5, 1):
        _, model, criterion, sample = build(data, flags)
        wrapped = vars(criterion)["forward"]
        own = lambda *x, size=size: (0 * wrapped.args[1](*x)[0], size, {})  # noqa: B023, E731
        total = own_terms.of_logits(model(**sample["net_input"])[0][sample["target"] != 1]).sum()
        expected = total if size == 5 else total / sample["ntokens"]
        torch.testing.assert_close(wrapped.func(wrapped.args[0], own, model, sample)[0], expected)


def test_another_parts_flag_of_one_of_our_names_is_not_ours(data):
    @register_lr_scheduler("with_our_names")
    class WithOurNames(LegacyFairseqLRScheduler):
        @staticmethod
        def add_args(parser):
            parser.add_argument("--eps", type=float, default=1e-8)
            parser.add_argument("--log-terms", action="store_true")

    flags = f"{SMOOTHED} --loss-terms r3f"
    ours = f"{flags} --criterion fused_unedited --lr-scheduler with_our_names --log-terms"
    assert_same_outcome(outcome(data, ours), outcome(data, f"{flags} {DROP_IN}"))


def test_a_criterion_with_no_scores_for_the_targets_positions_is_refused(data):
    flags = CMLM.replace("cmlm", "iterative_nonautoregressive")
    with pytest.raises(ValueError, match=r"cannot tell which head.*no scores.*fused_head"):
        outcome(data, f"{flags} --criterion fused_nat_loss --loss-terms r3f")


def test_its_own_flags_and_log_keys_stay_its_own(data, caplog):
    flags = f"{SMOOTHED} --criterion fused_namesake --loss-terms r3f --eps 4 --loss-weights mine"
    assert build(data, flags).criterion.given == (4, "mine")
    ours, theirs = outcome(data, flags), outcome(data, f"{SMOOTHED} {DROP_IN} --loss-terms r3f")
    assert_same_outcome(ours, (*theirs[:2], {**theirs[2], "symm_kl": 7}))
    assert "logs symm_kl itself" in caplog.text


def test_the_plain_name_gains_no_flag_and_the_fused_config_reaches_a_spawned_rank(data):
    plain, fused = (CRITERION_DATACLASS_REGISTRY[x] for x in ("unedited", "fused_unedited"))
    assert not hasattr(plain, "loss_terms") and hasattr(fused, "margin_size")
    assert pickle.loads(pickle.dumps(fused)) is fused
    assert not hasattr(
        build(data, f"{TRANSFORMER} --criterion fused_two_passes").criterion.args, "eps"
    )


def test_a_criterion_with_no_dataclass_that_makes_two_passes_itself(data):
    flags = f"{TRANSFORMER} --agreement 1 --criterion"
    _, model, criterion, sample = build(data, f"{flags} fused_two_passes --loss-terms confidence")
    logits = model(**sample["net_input"])[0][sample["target"] != 1]
    own = build(data, f"{flags} two_passes").criterion(model, sample)[0]
    assert_same_loss(criterion(model, sample)[0], own + own_terms.of_logits(logits).sum(), model)


def test_a_subclass_of_our_criterion_takes_terms_too(data):
    utils.import_user_module(Namespace(user_dir=str(ROOT / "examples/custom_criterion")))
    flags = f"{TRANSFORMER} --loss-terms r3f --eps 50% --criterion"
    ours = outcome(data, f"{flags} fused_focal_translation --focal-gamma 0")
    theirs = outcome(data, f"{flags} fused_cross_entropy")
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=1e-5)
    assert [ours[2][x] for x in ("loss", "symm_kl")] == [theirs[2][x] for x in ("loss", "symm_kl")]


def test_a_task_that_never_calls_forward_is_refused(data):
    task, _, criterion, _ = build(data, f"{SMOOTHED} --criterion fused_unedited --loss-terms r3f")
    with pytest.raises(ValueError, match="never calls the forward method of Unedited"):
        task.reduce_metrics([{"loss": 1, "ntokens": 1}], criterion)


def test_collectives_are_found_in_a_criterions_code():
    homes = ("fairseq.", "tests.support.unedited")
    kinds = {name: x for name, x in CRITERION_REGISTRY.items() if x.__module__.startswith(homes)}
    found = {name for name, kind in kinds.items() if names_a_collective([kind])}
    assert found == {"talkative", "fused_talkative"}

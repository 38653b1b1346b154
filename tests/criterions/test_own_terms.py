"""A user's terms and token loss, and the weights of every term, against plain formulas."""

import copy
import logging
import math
import pickle
from argparse import Namespace
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from fairseq import utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_ext.criterions import register_term
from fairseq_ext.testing import check_criterion
from tests.criterions.test_terms import (  # noqa: F401
    EVERY_TERM,
    LIKELIHOODS,
    TOKEN_LEVEL,
    Case,
    flat_gradient,
    prepared,
)
from tests.support.commands import DECODER, ENCODER, ROOT, TRANSFORMER
from tests.support.models import LSTM, MASKED_LM, SPEECH, assert_same_loss, build, logged, parsed
from tests.support.references import kl, token_losses

OWN_TERMS = ROOT / "tests/support/own_terms"
utils.import_user_module(Namespace(user_dir=str(OWN_TERMS)))
import own_terms  # noqa: E402

FUSED = "--criterion fused_label_smoothed_cross_entropy"
ON_LOGITS = list(LIKELIHOODS)[:-1]


def assert_adds(case, base, added):
    """`case` has the loss of `base`, which its own test holds to a formula, and `added`."""
    (loss, size, output), (expected, *_) = case.ours(), base.plain()
    expected = expected + sum(added.values())
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = flat_gradient(loss, case.model), flat_gradient(expected, base.exact)
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    shown = logged(case.criterion, output)
    for name, value in added.items():
        assert shown[f"loss_{name}"] == pytest.approx(value.item() / size, rel=1e-3, abs=6e-4)


def live_of(case):
    target = case.sample["target"]
    return target != 1 if case.likelihood in TOKEN_LEVEL else torch.ones(4, dtype=torch.bool)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("likelihood", ON_LOGITS)
def test_functions_of_rows_beside_every_built_in_term(prepared, likelihood, fused, caplog):  # noqa: F811
    weights = "--loss-weights own=0.8,confidence=-0.4,everything=3"
    flags = f"{weights} --loss-ramps own=10,everything=4..8"
    case = Case(prepared, likelihood, f"{EVERY_TERM},confidence,everything", flags)
    if not fused:
        case.unfuse()
    a, b = (case._forward(case.exact.train(), second)[0] for second in (False, True))
    teacher = torch.stack([case._forward(x)[0].detach() for x in case.teachers]).softmax(-1).mean(0)
    own = torch.arange(a.shape[:-1].numel()).view(a.shape[:-1]) % 5 + 1
    live = live_of(case)
    added = {
        "confidence": -0.4 * own_terms.of_logits(a)[live].sum(),
        "everything": 0.75 * own_terms.of_everything(a, b, teacher.log(), own)[live].sum(),
    }
    assert_adds(case, case, added)
    assert ("logits path" in caplog.text) == (not fused and likelihood in TOKEN_LEVEL)


@pytest.mark.parametrize("labels", ["ltr", "big"])
def test_a_function_of_rows_and_of_the_batch_on_ctc_frames(data, recogniser, labels):
    flags = f"{recogniser('wav2vec', labels)} --criterion fused_ctc"
    _, model, criterion, sample = build(data, f"{flags} --loss-terms confidence,states")
    seen = []
    model.w2v_encoder.w2v_model.encoder.register_forward_hook(lambda *x: seen.append(x[2][0]))
    loss = criterion(model, sample)[0]
    assert len(seen) == 1
    output = model(**sample["net_input"])
    live = ~output["padding_mask"]
    frames = own_terms.of_logits(output["encoder_out"].transpose(0, 1))[live].sum()
    pooled = (seen[1] * live[..., None]).sum(1) / live.sum(1, keepdim=True)
    expected = build(data, flags).criterion(model, sample)[0]
    assert_same_loss(loss, expected + frames + pooled[:, :3].sum(-1).square().sum(), model, 2e-3)
    watching = build(data, f"{flags} --log-terms confidence").criterion
    same, _, log = watching(model, sample)
    assert same.item() == pytest.approx(expected.item())
    assert logged(watching, log)["confidence"] == pytest.approx(
        (frames / live.sum()).item(), abs=2e-3
    )
    with pytest.raises(ValueError, match="no target, as under CTC"):
        build(data, f"{flags} --loss-terms margin").criterion(model, sample)


@pytest.mark.parametrize("divergence", ["reverse", "jsd"])
@pytest.mark.parametrize("terms", ["distill", "rdrop,distill"])
@pytest.mark.parametrize("likelihood", ["smoothed", "masked", "classes"])
def test_the_other_divergences(prepared, likelihood, terms, divergence):  # noqa: F811
    case = Case(prepared, likelihood, terms, f"--distill-divergence {divergence}")
    t = torch.stack([case._forward(x)[0].detach() / 2 for x in case.teachers]).softmax(-1).mean(0)
    views = [case._forward(case.exact, x)[0] / 2 for x in [False, True][: 1 + ("rdrop" in terms)]]
    forward, other = 0, 0
    for view in views:
        mean = ((view.softmax(-1) + t) / 2).log()
        jsd = (kl(t.log(), mean) + kl(view, mean)) / 2
        forward += kl(t.log(), view)[live_of(case)].sum()
        other += (jsd if divergence == "jsd" else kl(view, t.log()))[live_of(case)].sum()
    (loss, size, output), expected = case.ours(), case.plain()[0] + 0.3 * 4 * (other - forward)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = flat_gradient(loss, case.model), flat_gradient(expected, case.exact)
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    bits = other.item() / size / len(views) / torch.log(torch.tensor(2.0)).item()
    assert logged(case.criterion, output)["distill_kl"] == pytest.approx(bits, rel=1e-2, abs=6e-4)


def test_the_other_divergences_with_a_masked_class(data, teacher):
    for divergence in ("reverse", "jsd"):
        flags = f"--loss-terms distill --teacher-path {teacher} --distill-divergence {divergence}"
        _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} {flags}")
        never = torch.zeros(40).index_fill(0, torch.tensor([0]), -torch.inf)
        model.register_forward_hook(lambda _, __, out, x=never: (out[0] + x, out[1]))
        assert flat_gradient(criterion(model, sample)[0], model).isfinite().all()


@pytest.mark.parametrize("likelihood", ["smoothed", "ctc", "regression"])
def test_a_weight_and_a_ramp_multiply_a_built_in_terms_own(prepared, likelihood):  # noqa: F811
    halved = "--r3f-lambda 0.35 --rdrop-alpha 12 --distill-alpha 0.6"
    weights = "--loss-weights own=0.8,r3f=2,rdrop=0.5 --loss-ramps own=10,rdrop=10,distill=10"
    case = Case(prepared, likelihood, EVERY_TERM, f"{halved} {weights}")
    case.check()
    case.check(training=False)


def test_the_logged_terms_add_up_to_the_loss(prepared):  # noqa: F811
    case = Case(prepared, "plain", f"{EVERY_TERM},confidence,states", "--corpus-weights train=3")
    loss, size, output = case.ours()
    shown = logged(case.criterion, output)
    names = ["r3f", "rdrop", "distill", "own", "confidence", "states"]
    assert sorted(key[5:] for key in shown if key.startswith("loss_")) == sorted(names)
    likelihood = 3 * 0.7 * 2 * shown["nll_loss"] * torch.log(torch.tensor(2.0)).item()
    parts = sum(shown[f"loss_{name}"] for name in names)
    assert parts + likelihood == pytest.approx(loss.item() / size, abs=0.01)


def test_the_alignment_loss_is_the_views_mean_and_no_part_of_a_terms_gradient(prepared):  # noqa: F811
    case = Case(prepared, "alignment", "rdrop")
    views = [case._forward(case.exact, second) for second in (False, True)]
    mean = sum(case._sentence_loss(case.exact, view) for view in views).item() / 0.5 / 2
    _, size, output = case.ours()
    bits = logged(case.criterion, output)["alignment_loss"]
    assert bits == pytest.approx(mean / size / math.log(2), abs=1e-3)
    case._second = iter([False, True])
    values = case.criterion.compute(case.model, case.sample)
    parts = values["parts"]()
    torch.testing.assert_close(parts["rdrop"], values["terms"]["rdrop"])
    torch.testing.assert_close(sum(parts.values()), values["loss"])


def test_a_weight_of_0_turns_a_term_off(data):
    flags = f"{TRANSFORMER} {FUSED} --loss-terms r3f,distill,margin --loss-weights r3f=0,distill=0"
    assert list(build(data, flags).criterion.terms) == ["margin"]


def test_a_terms_flags_and_a_prefix(data, caplog):
    caplog.set_level(logging.INFO)
    flags = f"{TRANSFORMER} {FUSED} --ignore-prefix-size 1 --loss-terms margin --margin-size 0.25"
    flags += " --margin-cap 0.5"
    _, model, criterion, sample = build(data, flags)
    logits, target = model(**sample["net_input"])[0][:, 1:], sample["target"][:, 1:]
    gaps = (logits - logits.gather(-1, target[..., None]) + 0.25).clamp(0, 0.5).mean(-1)
    expected = token_losses(logits, target, ignore=1).sum() + gaps[target != 1].sum()
    assert_same_loss(criterion(model, sample)[0], expected, model)
    assert "the loss has the terms margin (margin_size 0.25, margin_cap 0.5)" in caplog.text


KERNELS = "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
CONVOLUTIONAL = "--encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16"
CONVOLUTIONAL += " --encoder-layers [(16,3)] --decoder-layers [(16,3)] --dropout 0"


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (TRANSFORMER, "states,decoded"),
        (LSTM, "states,decoded"),
        (f"--arch fconv {CONVOLUTIONAL}", "states,decoded"),
        (f"--arch lightconv {ENCODER} {DECODER} {KERNELS}", "states"),
        (SPEECH, "states,decoded"),
        (MASKED_LM, "states"),
    ],
    ids=["transformer", "lstm", "fconv", "lightconv", "speech", "roberta"],
)
def test_states_are_each_sentences_own_and_take_no_second_pass(data, flags, parts):
    _, model, criterion, sample = build(data, f"{flags} {FUSED} --loss-terms {parts}")
    batches, passes = [], []
    for term in criterion.terms.values():
        term.scale = lambda batch: batches.append(batch) or 1
    model.register_forward_hook(lambda *_: passes.append(1))
    criterion(model, sample)
    assert passes == [1]
    source = sample["net_input"]["src_tokens"]
    values, padding = batches[0].encoder_states
    assert values.shape == (5, padding.shape[1], 16) and values.requires_grad
    if not source.is_floating_point():
        assert torch.equal((~padding).sum(1), (source != 1).sum(1)) and padding.any()
    if "decoded" in parts:
        values, padding = batches[0].decoder_states
        assert values.shape == (*sample["target"].shape, 16)
        assert torch.equal(padding, sample["target"] == 1)


def test_the_decoders_states_in_a_classifier(tables):
    flags = f"--task sentence_prediction --arch bart_base {ENCODER} {DECODER} --num-classes 3"
    flags += " --add-prev-output-tokens --criterion sentence_prediction_r3f --loss-terms decoded"
    _, model, criterion, sample = build(tables / "data", f"{flags} --separator-token 2")
    seen = []
    criterion.terms["decoded"].scale = lambda batch: seen.append(batch.decoder_states) or 1
    criterion(model, sample)
    assert torch.equal(seen[0].padding, sample["net_input"]["prev_output_tokens"] == 1)


def test_a_term_on_the_batch_gets_the_first_view_and_the_sentences_weights(data, tmp_path):
    lines = len(build(data, TRANSFORMER).task.dataset("train"))
    (tmp_path / "w.txt").write_text("".join(f"{n % 4}\n" for n in range(lines)))
    flags = f"{TRANSFORMER} {FUSED} --sentence-weights {tmp_path}/w.txt --eps 1 --loss-terms r3f"
    _, model, criterion, sample = build(data, f"{flags},states")
    net_input = sample["net_input"]
    states = model.encoder(net_input["src_tokens"], net_input["src_lengths"])["encoder_out"][0]
    live = (net_input["src_tokens"] != 1)[..., None]
    pooled = (states.transpose(0, 1) * live).sum(1) / live.sum(1)
    added = (pooled[:, :3].sum(-1).square() * (sample["id"] % 4)).sum()
    expected = build(data, flags).criterion(model, sample)[0] + added
    assert_same_loss(criterion(model, sample)[0], expected, model)


SHARED = (
    "--label-smoothing 0.1 --z-loss 0.01 --report-accuracy --ignore-prefix-size 1 --sentence-avg "
    "--drop-worst-ratio 0.3 --corpus-weights train=2 --report-by-corpus --subtract-target-entropy "
    "--loss-terms r3f,rdrop,distill,confidence --eps 0.3"
)


@pytest.mark.parametrize("fused", [True, False])
def test_a_token_loss_has_every_shared_flag_and_term(data, teacher, fused):
    results = []
    for name in ("own_cross_entropy", "fused_label_smoothed_cross_entropy"):
        flags = f"{TRANSFORMER} --criterion {name} {SHARED} --teacher-path {teacher}"
        _, model, criterion, sample = build(data, flags)
        if not fused:
            model.fused_head = lambda **_: None
        model.set_num_updates(1)
        loss, size, output = criterion(model, sample)
        results.append((loss, size, flat_gradient(loss, model), logged(criterion, output)))
    torch.testing.assert_close(results[0][:3], results[1][:3], rtol=1e-4, atol=1e-4)
    assert results[0][3] == pytest.approx(results[1][3], abs=0.011)


@pytest.mark.parametrize("model", [TRANSFORMER, LSTM, MASKED_LM], ids=["text", "lstm", "roberta"])
def test_a_token_loss_with_a_config_that_knows_nothing_of_ours(data, model):
    _, model, criterion, sample = build(data, f"{model} --criterion own_power --power 3")
    target = sample["target"]
    for network in (model, copy.deepcopy(model).eval()):
        expected = network(**sample["net_input"])[0].gather(-1, target[..., None])[target != 1]
        assert_same_loss(criterion(network, sample)[0], expected.abs().pow(3).sum(), network)
        model.fused_head = lambda **_: None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("needy", "needs a second view; give register_term views=2"),
        ("averaged", r"averaged must return one loss per position, of shape \(1,\), got \(\)"),
        ("above_median", 'above_median compares rows.*on="batch"'),
        ("none --criterion own_median", "token_loss compares rows"),
        ("none --log-terms above_median", "above_median compares rows"),
        ("none --log-terms rdrop", "--log-terms takes terms that are one function"),
        ("margin --log-terms margin", "margin is in --loss-terms and in --log-terms"),
        ("misshapen", r"misshapen must return one loss per sentence, of shape \(5,\)"),
        ("margin --margin-size -1", "--margin-size must be finite and at least 0"),
        ("everything", "--teacher-path must name a checkpoint file"),
        ("margin --loss-weights margin=1,marign=2", "names 'marign', which is not in --loss-terms"),
        ("r3f --loss-weights r3f=-1", "the weight of 'r3f' must be finite and at least 0"),
        ("distill --loss-weights distill=3", r"the weight of 'distill' must be in \[0, 2.0\]"),
        ("aligned", "Alignments, which a likelihood of tokens cannot make"),
        ("cr_ctc", "needs --criterion fused_ctc"),
    ],
)
def test_a_mistake_is_named(data, flags, message):
    with pytest.raises(ValueError, match=message):
        _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} --loss-terms {flags}")
        criterion(model, sample)


def test_no_rule_can_be_skipped_for_a_term_that_compares_rows():
    with pytest.raises(ValueError, match="above_median compares rows"):
        check_criterion("fused_cross_entropy", "--loss-terms above_median", skip=["split"])


@pytest.mark.parametrize("likelihood", ["smoothed", "masked", "classes"])
@pytest.mark.parametrize("training", [True, False])
def test_a_logged_term_is_a_mean_and_trains_nothing(prepared, likelihood, training):  # noqa: F811
    plain, case = (Case(prepared, likelihood, "none", x) for x in ("", "--log-terms confidence"))
    results = [x.ours(training) for x in (plain, case)]
    before, after = (flat_gradient(y[0], x.model) for x, y in zip((plain, case), results))
    torch.testing.assert_close(after, before, rtol=1e-4, atol=1e-4)
    before, after = (logged(x.criterion, y[2]) for x, y in zip((plain, case), results))
    values = own_terms.of_logits(case._forward(case.exact)[0])
    assert after.pop("confidence") == pytest.approx(values[live_of(case)].mean().item(), abs=2e-3)
    assert after == pytest.approx(before, abs=0.011)


def test_a_logged_term_on_the_batch_and_one_with_flags(data):
    flags = "--log-terms states,margin --margin-size 2 --sentence-avg"
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} {flags}")
    trained = build(data, f"{TRANSFORMER} {FUSED} {flags.replace('--log', '--loss')}").criterion
    (loss, _, log), target = criterion(model, sample), sample["target"]
    plain = token_losses(model(**sample["net_input"])[0], target, ignore=1).sum()
    assert_same_loss(loss, plain, model)
    found, sums = logged(criterion, log), logged(trained, trained(model, sample)[2])
    assert found["states"] == sums["loss_states"] and "loss_states" not in found
    assert found["margin"] == pytest.approx(5 * sums["loss_margin"] / sample["ntokens"], abs=2e-3)


def test_each_tokens_loss_and_a_batch_with_no_token(data):
    flags = f"{MASKED_LM} --criterion own_power --loss-terms confidence,margin,rdrop"
    _, model, criterion, sample = build(data, flags)
    each, total = (criterion(model, sample, reduce)[0] for reduce in (False, True))
    torch.testing.assert_close(each.sum(), total)
    sample["target"].fill_(1)
    nothing = criterion(model, sample)[0]
    assert nothing == 0 and not flat_gradient(nothing, model).any()


def test_a_config_with_a_terms_flags_can_be_sent_to_a_spawned_rank(data):
    args = parsed(data, f"{TRANSFORMER} --criterion own_power --margin-size 3")
    cfg = pickle.loads(pickle.dumps(convert_namespace_to_omegaconf(copy.deepcopy(args))))
    assert cfg.criterion.margin_size == 3


def test_a_regression_has_no_rows(prepared):  # noqa: F811
    with pytest.raises(ValueError, match="the term confidence reads logits"):
        Case(prepared, "regression", "confidence")
    with pytest.raises(ValueError, match="--distill-divergence is for classes"):
        Case(prepared, "regression", "distill", "--distill-divergence jsd")


def test_a_models_loss_may_not_have_a_terms_name(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} --loss-terms model,margin")
    model.get_losses = lambda *_: {"margin": 1.0}
    with pytest.raises(ValueError, match="the model's loss 'margin' has the name of a term"):
        criterion(model, sample)


@dataclass
class Clashing:
    eps: float = 0.1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("r3f", {}, "is taken"),
        ("likelihood", {}, "is taken"),
        (F.relu, {}, "takes a name"),
        ("a,b", {}, "takes a name"),
        ("new", {"on": "tokens"}, "on must be one of rows, batch"),
        ("new", {"on": "batch", "inputs": len}, "only a function of rows takes inputs"),
        ("new", {"dataclass": Clashing}, "--eps is a flag of the term r3f"),
    ],
)
def test_a_registration_that_cannot_work_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        register_term(name, **options)(F.relu)

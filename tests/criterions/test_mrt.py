"""Minimum risk, and the methods that sample and score whole sentences."""

import re
from collections import Counter
from functools import partial

import pytest
import sacrebleu
import torch
import torch.nn.functional as F

from fairseq_ext.testing import check_criterion
from tests.criterions.test_generation import FCONV
from tests.criterions.test_weighted_data import weight_of, write_weights
from tests.support.commands import (
    DECODER,
    ENCODER,
    NO_CASE,
    TRANSFORMER,
    assert_ranks_agree,
    assert_same_weights,
    resumes_exactly,
    train,
)
from tests.support.models import LANGUAGE_MODEL, LSTM, MASKED_LM, assert_same_loss, build, logged
from tests.support.references import token_losses
from tests.support.translations import LEARN, TASKS

PLAIN = "--criterion fused_label_smoothed_cross_entropy"
MRT = f"{PLAIN} --loss-terms mrt --mrt-samples 4"
PAD, EOS = 1, 2


def log_prob(model, sample, row, tokens, prefix=0):
    """Of one sentence, through the model's own forward pass."""
    given = sample["net_input"]["prev_output_tokens"]
    own = torch.cat([given[row][given[row] != PAD][:1], tokens[:-1]]).repeat(len(given), 1)
    logits = model(**{**sample["net_input"], "prev_output_tokens": own})[0][row]
    return -token_losses(logits[None], tokens[None], ignore=PAD)[0, prefix:].sum()


def candidates(drawn):
    return [[x[x != PAD] for x in rows if (x != PAD).any()] for rows in drawn]


def spy(criterion):
    """Keeps what the criterion draws."""
    kept, draw = [], criterion.sample_sentences
    criterion.sample_sentences = lambda *args: kept.append(draw(*args)) or kept[-1]
    return kept


@pytest.mark.parametrize(
    ("flags", "metric"),
    [
        (TRANSFORMER, "chrf"),
        (f"{TRANSFORMER} --sentence-avg --left-pad-target", "bleu"),
        (f"{LSTM} --ignore-prefix-size 1", "chrf"),
        (f"{FCONV} --dropout 0", "chrf"),
        (f"--arch bart_base {ENCODER} {DECODER} --attention-dropout 0", "bleu"),
    ],
    ids=["transformer", "sentences", "lstm", "fconv", "bart"],
)
def test_the_loss_and_its_gradient_are_the_formulas(data, tmp_path, flags, metric):
    flags, prefix = f"{flags} {write_weights(tmp_path, 40)}", int("prefix" in flags)
    own = f"{MRT} --mrt-alpha 0.3 --mrt-metric {metric} --loss-weights mrt=50"
    task, model, criterion, sample = build(data, f"{flags} {own}")
    kept = spy(criterion)
    loss, size, log = criterion(model.train(), sample)
    log = logged(criterion, log)
    risks, score = [], getattr(sacrebleu, f"sentence_{metric}")
    for row, drawn in enumerate(candidates(kept[0])):
        reference = sample["target"][row][sample["target"][row] != PAD]
        wanted = task.tgt_dict.string(reference[prefix:])
        texts = (task.tgt_dict.string(x[prefix:]) for x in drawn)
        costs = torch.tensor([1 - score(text, [wanted]).score / 100 for text in texts])
        each = torch.stack([log_prob(model, sample, row, x, prefix) for x in drawn])
        risks.append((0.3 * each).softmax(0) @ costs)
    risks = torch.stack(risks)
    share = 1 if "sentence-avg" in flags else (sample["target"] != PAD).sum(1) - prefix
    likelihood, plain_size, _ = build(data, f"{flags} {PLAIN}").criterion(model, sample)
    term = 50 * (risks * share * weight_of(sample["id"])).sum()
    assert_same_loss(loss, likelihood + term, model, 1e-3)
    assert size == plain_size and 0 < risks.min() < 1
    assert log["risk"] == pytest.approx(risks.mean().item(), abs=1e-4)


def test_samples_follow_the_models_distribution_without_dropout(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {MRT} --dropout 0.5", sentences=2)
    with torch.no_grad():
        model.decoder.output_projection.weight *= 2
    copies = torch.tensor([0, 1] * 1500)
    batch = {
        "target": sample["target"][copies],
        "net_input": {k: x[copies] for k, x in sample["net_input"].items()},
    }
    state = torch.get_rng_state()
    drawn = criterion.sample_sentences(model.train(), batch, 1)[:, 0]
    assert model.decoder.training and state.equal(torch.get_rng_state())
    # Given the tokens before it, a token's mean log-probability is minus the entropy.
    inputs = {**batch["net_input"], "prev_output_tokens": F.pad(drawn[:, :-1], (1, 0), value=EOS)}
    logits = model.eval()(**inputs)[0].detach().index_fill(-1, torch.tensor(PAD), -1e4)
    log_p, live = logits[:, :10].log_softmax(-1), drawn[:, :10] != PAD
    gap = log_p.gather(2, drawn[:, :10, None])[..., 0] - (log_p.exp() * log_p).sum(-1)
    assert gap[live].mean().abs() < 4 * gap[live].std() / live.sum().sqrt()
    first = Counter(drawn[::2, 0].tolist())
    shares = torch.tensor([first[token] / 1500 for token in range(log_p.shape[-1])])
    torch.testing.assert_close(shares, log_p[0, 0].exp(), atol=0.04, rtol=0)
    assert ((drawn == EOS).sum(1) == 1).all() and len(set((drawn != PAD).sum(1).tolist())) > 5


def test_repeats_are_dropped_and_give_no_nan(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {MRT}")
    # So that it says nothing, every time.
    model.decoder.output_projection.register_forward_hook(
        lambda _, __, logits: logits + 50 * (torch.arange(logits.shape[-1]) == EOS)
    )
    kept = spy(criterion)
    loss, _, log = criterion(model.train(), sample)
    assert (
        kept[0].tolist() == [[[EOS], [PAD], [PAD], [PAD]]] * 5
        and logged(criterion, log)["risk"] == 1
    )
    likelihood = build(data, f"{TRANSFORMER} {PLAIN}").criterion(model, sample)[0]
    assert_same_loss(loss, likelihood + sample["ntokens"], model)


def test_candidates_are_fused_and_share_the_encoder(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {MRT}")
    rows, drawn = [], criterion.sample_sentences(model, sample, 4)
    model.encoder.layers[0].register_forward_hook(lambda _, __, x: rows.append(x.shape[1]))
    head = criterion.sentence_head(model, sample, drawn)
    assert rows == [5] and len(head.features) == 20 and head.features.shape[-1] == 16
    with pytest.raises(ValueError, match=r"shape \[5, candidates, length\], got \[5, \d+\]"):
        criterion.sentence_log_probs(model, sample, sample["target"])


@pytest.mark.parametrize("task", ["prefix", "start-tag", "mbart", "speech"])
def test_candidates_have_their_references_tags(translations, task):
    folder, flags = TASKS[task]
    limits = "--max-source-positions 64 --max-target-positions 64"
    task, model, criterion, _ = build(translations / folder, f"{flags} {limits} {MRT}")
    dataset, prefix = task.dataset("train"), int("replacing" not in flags and "mbart" not in flags)
    sample = dataset.collater([dataset[index] for index in (0, 1, len(dataset) - 1)])
    drawn = criterion.sample_sentences(model.eval(), sample, 3)
    found, texts = (
        criterion.sentence_log_probs(model, sample, drawn),
        criterion.texts(model, sample),
    )
    assert all(re.fullmatch("[a-z ]+", text) for text in texts)
    for row, own in enumerate(candidates(drawn)):
        reference = sample["target"][row][sample["target"][row] != PAD]
        assert all(x[:prefix].equal(reference[:prefix]) and x[-1] == reference[-1] for x in own)
        torch.testing.assert_close(found[row, 0], log_prob(model, sample, row, own[0], prefix))


@resumes_exactly
@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("translation", "--ddp-backend pytorch_ddp --loss-terms mrt,r3f"),
        ("round-robin", "--ddp-backend legacy_ddp"),
        ("prefix", "--ddp-backend pytorch_ddp --checkpoint-activations"),
        ("speech", "--ddp-backend pytorch_ddp"),
    ],
    ids=["translation", "round-robin", "checkpointed", "speech"],
)
@pytest.mark.sampled("translation")
def test_two_ranks_that_resume_equal_one_process(translations, tmp_path, task, flags):
    folder, model = TASKS[task]
    fit = partial(train, translations / folder, model=model)
    flags = f"{MRT} {flags} --loss-weights mrt=5 --lr 0.02 --batch-size 9 --max-update 5"
    flags += " --save-interval-updates 2 --disable-validation"
    one = fit(tmp_path / "one", f"{flags} --update-freq 2")
    fit(tmp_path, flags, ranks=2, kill_at=3, check=False, die_together=True)
    two = fit(tmp_path, flags, ranks=2)
    assert_ranks_agree(two)
    assert_same_weights(two.weights, one.weights)
    assert two.column("risk") == pytest.approx(one.column("risk")[2:], abs=2e-4)


@pytest.mark.sampled(NO_CASE)
def test_it_lowers_the_risk_in_half_precision(translations, tmp_path):
    folder, model = TASKS["translation"]
    flags = f"{LEARN} --loss-terms mrt --fp16 --fp16-init-scale 1 --max-update 64 --no-save"
    flags += " --disable-validation --loss-weights mrt=1000 --term-gradients-every 8"
    result = train(translations / folder, tmp_path, flags, model=model)
    risks = [risk for risk in result.column("risk") if risk]
    # Rounding, which differs between CPUs, changes the samples. A few batches would be too noisy.
    assert sum(risks[-24:]) / 24 < sum(risks[:4]) / 4 - 0.05 and "logits path" not in result.log
    assert any(x.get("gnorm_mrt", 0) > 3 * x.get("gnorm_likelihood", 1e9) for x in result.records())


def test_it_keeps_every_rule():
    check_criterion("fused_label_smoothed_cross_entropy", "--loss-terms mrt", skip=["split"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LANGUAGE_MODEL} {MRT}", "needs a model that generates from a source"),
        (f"{MASKED_LM} --criterion fused_masked_lm --loss-terms mrt", "mrt needs a decoder"),
        (f"{TRANSFORMER} {MRT} --mrt-samples 1", "--mrt-samples must be finite and at least 2"),
        (f"{TRANSFORMER} {MRT} --mrt-alpha 0", "--mrt-alpha must be finite and greater than 0"),
        (f"{TRANSFORMER} {MRT} --mrt-metric ter", "--mrt-metric .*chrf.*bleu.*ter"),
    ],
    ids=range(5),
)
def test_what_cannot_work_is_refused(data, flags, message):
    with pytest.raises(ValueError, match=message):
        _, model, criterion, sample = build(data, flags)
        criterion(model.train(), sample)

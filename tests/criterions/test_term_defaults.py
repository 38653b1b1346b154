"""A term that is only named has a weight, does something, and says what it does."""

import copy
import logging

import pytest
import torch

from tests.criterions.test_ctc import seeded
from tests.criterions.test_r3f import input_embedding, observed, plain_r3f
from tests.support.commands import DECODER, TRANSFORMER, train
from tests.support.models import assert_same_loss, build, logged
from tests.support.recognisers import MASKING
from tests.support.tables import CLASSIFIER

FUSED = f"{TRANSFORMER} --criterion fused_label_smoothed_cross_entropy --label-smoothing 0.1"
CTC = "--criterion fused_ctc"


def test_r3f_weighs_each_position_a_tenth_whatever_the_length(data):
    _, model, criterion, sample = build(data, f"{FUSED} --loss-terms r3f")
    (loss, _, _), (source, *_) = observed(criterion, model, sample)
    smoothed, divergence = plain_r3f(model, sample, source[1::2], False, scale=1)
    assert divergence > 0.01
    assert_same_loss(loss, smoothed + 0.1 * divergence, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [0.01, 10])
def test_the_noise_is_a_tenth_of_the_embeddings_in_any_precision(data, dtype, size):
    _, model, criterion, sample = build(data, f"{FUSED} --loss-terms r3f")
    embedding, tokens = input_embedding(model.to(dtype)), sample["net_input"]["src_tokens"]
    embedding.weight.data *= size
    noise = observed(criterion, model, sample)[1][0][1::2].float()
    share = noise[tokens != 1].norm() / embedding(tokens).float().norm()
    assert share.item() == pytest.approx(0.1, rel=0.15) and not noise[tokens == 1].any()


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ("r3f", "r3f (weight 0.1 per position, normal noise with eps 10% of the input)"),
        (
            "r3f --r3f-lambda 1 --eps 1e-5",
            "r3f (weight 1 times sample_size / sentences, normal noise with eps 1e-05)",
        ),
        ("rdrop", "rdrop (alpha 1)"),
        ("distill --teacher-path {teacher}", "distill (alpha 0.5, temperature 1)"),
    ],
    ids=range(4),
)
def test_the_log_states_the_weights(data, teacher, caplog, flags, weights):
    caplog.set_level(logging.INFO)
    build(data, f"{FUSED} --loss-terms {flags.format(teacher=teacher)}")
    assert f"the loss has the terms {weights}" in caplog.text


def test_a_kl_over_frames_weighs_less_than_one_over_tokens(data, recogniser):
    cfg = build(data, f"{recogniser('wav2vec')} {CTC}").criterion.cfg
    assert (cfg.rdrop_alpha, cfg.distill_alpha) == (0.1, 0.1)


def test_a_classifier_keeps_the_originals_lambda(tables):
    flags = f"{CLASSIFIER} --num-classes 3 --criterion sentence_prediction_r3f"
    assert "weight 1 times" in str(build(tables / "data", flags).criterion.terms["r3f"])


@pytest.mark.parametrize(
    ("flags", "equal"),
    [("rdrop", True), ("r3f --eps 0", True), ("r3f", False), ("rdrop --dropout 0.1", False)],
)
def test_a_second_view_that_equals_the_first_is_named_once(data, caplog, flags, equal):
    _, model, criterion, sample = build(data, f"{FUSED} --loss-terms {flags}")
    for _ in range(2):
        criterion(model, sample)
    assert caplog.text.count("the second view equals the first") == equal


def test_a_teacher_with_no_weight_is_not_asked_for(data):
    assert not build(data, f"{FUSED} --loss-terms distill --distill-alpha 0").criterion.terms


def test_a_teacher_that_would_be_dropped_is_refused(data, teacher, tmp_path):
    flags = f"--criterion fused_distillation --teacher-path {teacher} --max-update 1 --no-save"
    refused = train(data, tmp_path, f"{flags} --loss-terms r3f", check=False)
    assert "give --loss-terms r3f,distill" in refused.log.splitlines()[-1]
    assert not refused.records() and train(data, tmp_path, f"{flags} --loss-terms none").records()


@pytest.mark.parametrize("terms", ["r3f", "r3f,model"], ids=["one pass", "two passes"])
@pytest.mark.parametrize("kind", ["wav2vec", "hubert", "with a decoder"])
def test_r3fs_views_of_speech_differ_by_the_noise_alone(data, recogniser, kind, terms):
    flags = f"{recogniser(kind.replace('with a decoder', 'wav2vec'))} {CTC}"
    if kind == "with a decoder":
        flags += f" --arch wav2vec_seq2seq --autoregressive {DECODER} --decoder-layerdrop 0"
        flags += " --encoder-embed-dim 16"
        flags = flags.replace("fused_ctc", "fused_cross_entropy")
    flags += f" {MASKING} --mask-channel-prob 0.5 --mask-channel-length 2 --loss-terms {terms}"
    divergences = []
    for own in ("--eps 0", ""):
        _, model, criterion, sample = build(data, f"{flags} {own}")
        model.get_losses = lambda *_: {}
        divergences.append(seeded(criterion, model, sample)[2]["symm_kl"])
    assert divergences[0] < 1e-4 < 1e-3 < divergences[1]


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("r3f", "symm_kl"),
        ("rdrop", "rdrop_kl_loss"),
        ("cr_ctc", "cr_ctc_kl"),
        ("cr_ctc --cr-ctc-mask-factor 2.5", "cr_ctc_kl"),
        ("inter_ctc", "inter_ctc_loss"),
    ],
)
def test_each_starts_under_the_masking_of_fairseqs_recipes(data, recogniser, term, key):
    masking = "--apply-mask --mask-prob 0.75 --mask-length 10"
    flags = f"{recogniser('wav2vec')} {CTC} {masking} --loss-terms {term}"
    _, model, criterion, sample = build(data, flags)
    loss, _, log = criterion(model, sample)
    assert loss.isfinite() and logged(criterion, log)[key] > 0


@pytest.mark.parametrize(("layers", "middle"), [(3, 1), (12, 6)])
def test_inter_ctc_takes_the_middle_layer(data, recogniser, layers, middle):
    losses = []
    for own in ("", f"--inter-ctc-layers {middle}", f"--inter-ctc-layers {middle + 1}"):
        flags = f"{recogniser('pre-norm')} {CTC} --loss-terms inter_ctc {own}"
        _, model, criterion, sample = build(data, flags)
        encoder = model.w2v_encoder.w2v_model.encoder
        encoder.layers.extend(copy.deepcopy(encoder.layers[0]) for _ in range(layers - 3))
        losses.append(criterion(model, sample)[0])
    assert losses[0] == losses[1] != losses[2]

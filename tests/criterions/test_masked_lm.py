"""Under masked LM, every token-level criterion scores and counts the masked positions alone."""

import pytest
import torch
from fairseq import checkpoint_utils, metrics

from tests.criterions.test_r3f import R3F, observed
from tests.support.commands import assert_ranks_agree, assert_same_weights, train
from tests.support.models import MASKED_LM, assert_same_loss, build
from tests.support.references import kl, symmetric, token_losses

fused_or_not = pytest.mark.parametrize("fused", [True, False])


def masked_lm(data, flags, fused=True):
    _, model, criterion, sample = build(data, f"{MASKED_LM} {flags}", sentences=7)
    torch.nn.init.normal_(model.encoder.lm_head.bias)
    torch.nn.init.normal_(model.encoder.lm_head.weight)
    if not fused:
        model.encoder.lm_head.register_forward_hook(lambda _, __, logits: logits * 1)
    return model, criterion, sample, sample["target"] != 1


def smoothed(logits, sample):
    return token_losses(logits, sample["target"], 0.1, "others", ignore=1).sum()


@fused_or_not
@pytest.mark.parametrize("name", ["fused_label_smoothed_cross_entropy", "fused_cross_entropy"])
def test_the_perplexity_is_that_of_masked_lm(data, name, fused):
    model, criterion, sample, masked = masked_lm(data, f"--criterion {name}", fused)
    logged = []
    for one in (criterion, masked_lm(data, "--criterion masked_lm")[1]):
        _, size, log = one(model, sample)
        with metrics.aggregate(new_root=True) as meters:
            one.reduce_metrics([log])
        logged.append([int(size), log["ntokens"], meters.get_smoothed_value("ppl")])
    assert logged[0] == pytest.approx(logged[1], rel=1e-4)
    assert logged[0][0] == masked.sum() < sample["ntokens"]


@fused_or_not
def test_r3f(data, fused):
    model, criterion, sample, masked = masked_lm(data, R3F, fused)
    embedding = model.encoder.sentence_encoder.embed_tokens
    (loss, size, _), (*_, noise) = observed(criterion, model, sample, embedding)
    clean = model(**sample["net_input"])[0]
    with embedding.register_forward_hook(lambda _, __, output: output + noise[1::2]):
        divergence = symmetric(clean, model(**sample["net_input"])[0])[masked].sum()
    assert size == masked.sum() and divergence > 0.01
    assert_same_loss(loss, smoothed(clean, sample) + 0.7 * divergence * size / 7, model, 1e-3)


@pytest.mark.parametrize("prefix", [0, 2])
def test_rdrop(data, prefix):
    flags = "--criterion fused_rdrop --label-smoothing 0.1 --rdrop-alpha 3 --dropout 0.3"
    model, criterion, sample, masked = masked_lm(data, f"{flags} --ignore-prefix-size {prefix}")
    torch.manual_seed(2)
    loss, size, _ = criterion(model, sample)
    torch.manual_seed(2)
    logits = model(sample["net_input"]["src_tokens"].repeat_interleave(2, 0))[0]
    a, b, masked[:, :prefix] = logits[0::2], logits[1::2], False
    sample["target"][:, :prefix] = 1
    expected = smoothed(a, sample) + smoothed(b, sample) + 1.5 * symmetric(a, b)[masked].sum()
    assert size == masked.sum()
    assert_same_loss(loss, expected, model, 1e-3)


def test_only_the_drop_in_for_masked_lm_passes_the_models_own_probabilities_by(data):
    for name in ("masked_lm", "label_smoothed_cross_entropy"):
        model, criterion, sample, _ = masked_lm(data, f"--criterion fused_{name}")
        model.get_normalized_probs = lambda output, log_probs: (output[0] / 2).log_softmax(-1)
        expected = masked_lm(data, f"--criterion {name}")[1](model, sample)[0]
        assert_same_loss(criterion(model, sample)[0], expected, model)


def test_a_model_that_has_no_probabilities_of_its_own(data, monkeypatch):
    model, criterion, sample, _ = masked_lm(data, "--criterion fused_cross_entropy")
    monkeypatch.delattr(type(model), "get_normalized_probs")
    expected = masked_lm(data, "--criterion masked_lm")[1](model, sample)[0]
    assert_same_loss(criterion(model, sample)[0], expected, model)


@pytest.mark.fast
def test_distillation(data, tmp_path):
    train(data / "lm", tmp_path, "--criterion masked_lm --max-update 3", model=MASKED_LM)
    path = tmp_path / "checkpoint_last.pt"
    flags = f"--criterion fused_distillation --label-smoothing 0.1 --teacher-path {path}"
    model, criterion, sample, masked = masked_lm(data, flags)
    (teacher,), _ = checkpoint_utils.load_model_ensemble([str(path)])
    student, theirs = (m(**sample["net_input"])[0] for m in (model, teacher.eval()))
    expected = smoothed(student, sample) / 2 + kl(theirs.detach(), student)[masked].sum() / 2
    loss, size, _ = criterion(model, sample)
    assert size == masked.sum()
    assert_same_loss(loss, expected, model, 1e-3)


@pytest.mark.parametrize("flags", ["--criterion fused_masked_lm", R3F])
def test_a_batch_with_nothing_masked(data, flags):
    model, criterion, sample, _ = masked_lm(data, flags)
    sample["target"].fill_(1)
    loss, size, _ = criterion(model, sample)
    loss.backward()
    assert loss == size == 0 and not model.encoder.lm_head.bias.grad.any()


def test_r3f_on_two_ranks_equals_one_process(data, tmp_path):
    flags = f"{R3F} --max-epoch 2 --no-save --lr 0.02"
    ranks = train(data / "lm", tmp_path, flags, model=MASKED_LM, ranks=2)
    assert_ranks_agree(ranks)
    single = train(data / "lm", tmp_path, f"{flags} --update-freq 2", model=MASKED_LM)
    assert_same_weights(ranks.weights, single.weights)
    assert ranks.column("ppl") == pytest.approx(single.column("ppl"), rel=1e-3)

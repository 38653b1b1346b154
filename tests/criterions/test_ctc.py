"""`fused_ctc` against stock's `ctc`, and its terms against their formulas."""

import copy
import logging
import math
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions.ctc import CtcCriterion
from fairseq.models.wav2vec import Wav2VecCtc

from fairseq_ext.compat.older import ctc_task
from tests.support.catalogue import STEADY
from tests.support.commands import (
    TRANSFORMER,
    USER_DIR,
    assert_ranks_agree,
    assert_same_weights,
    run,
    train,
)
from tests.support.models import SPEECH, assert_same_loss, build, gradients, logged
from tests.support.recognisers import MASKING, NOISY
from tests.support.references import Operations, kl, symmetric

OURS = "--criterion fused_ctc"
both_paths = pytest.mark.parametrize("labels", ["ltr", "big"])


def seeded(function, *args, seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    # fairseq's main branch draws each mask from a new generator.
    make = np.random.default_rng
    with patch("numpy.random.default_rng", lambda _: make(np.random.randint(2**31))):
        return function(*args)


def assert_is_stock(data, flags, change=lambda model: None):
    _, model, ours, sample = build(data, f"{flags} {OURS}")
    stock = build(data, f"{flags} --criterion ctc").criterion
    change(model)
    for training in (True, False):
        model.train(training)
        results = [seeded(criterion, model, sample) for criterion in (ours, stock)]
        assert results[0][1] == results[1][1]
        assert_same_loss(results[0][0], results[1][0], model, tolerance=2e-3)
        logs = [logged(x, log) for x, (*_, log) in zip((ours, stock), results)]
        assert logs[0] == pytest.approx(logs[1], abs=2e-3)
    assert logs[0]["wer"] > 0 < logs[0]["uer"]
    return ours, model, sample


@both_paths
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("wav2vec", f"{NOISY} --sentence-avg"),
        ("wav2vec", "--freeze-finetune-updates 5 --post-process none"),
        ("pre-norm", "--blank-weight 2 --feature-grad-mult 1"),
        ("pre-norm", "--blank-weight 1 --blank-mode set --checkpoint-activations"),
        ("hubert", NOISY),
    ],
)
@pytest.mark.sampled("sentence-avg|hubert.*big|weight 2.*big")
def test_it_is_stocks(data, recogniser, caplog, kind, flags, labels):
    with caplog.at_level(logging.INFO):
        assert_is_stock(data, f"{recogniser(kind, labels)} {flags}")
    # Adding to the blank's logits alone builds them. Setting them is a mask of classes.
    builds = "--blank-weight 2" in flags
    assert ("is fused" in caplog.text) == (labels == "big" and not builds)
    assert ("logits path" in caplog.text) == (labels == "big" and builds)


def test_a_fused_head_builds_no_logits(data, recogniser):
    _, model, criterion, sample = build(data, f"{recogniser('wav2vec', 'big')} {OURS}")
    (head,) = criterion.ctc_heads(model, sample)
    assert head.weight.is_set_to(model.w2v_encoder.proj.weight) and head.features.shape == (
        5,
        28,
        16,
    )
    assert head.lengths.tolist() == [24, 25, 26, 27, 28]


class Cooled(Wav2VecCtc):
    def get_logits(self, net_output, normalize=False):
        return super().get_logits(net_output) / 3


def test_a_model_that_changes_its_logits_is_obeyed(data, recogniser):
    flags = f"{recogniser('wav2vec', 'big')} {NOISY}"
    assert_is_stock(data, flags, lambda model: setattr(model, "__class__", Cooled))


def test_eos_in_the_target_and_a_batch_with_no_padding(data, recogniser):
    _, model, ours, sample = build(data, f"{recogniser('wav2vec', 'big')} {OURS}", sentences=1)
    stock = build(data, f"{recogniser('wav2vec', 'big')} --criterion ctc").criterion
    sample["target"] = F.pad(F.pad(sample["target"], (0, 1), value=2), (2, 0), value=1)
    del sample["ntokens"], sample["target_lengths"]
    (loss, size, _), (expected, wanted, _) = (x(model, sample) for x in (ours, stock))
    assert size == wanted == 3
    assert_same_loss(loss, expected, model, tolerance=2e-3)


@both_paths
def test_another_blank_and_other_references_are_stocks(data, recogniser, labels):
    task, model, ours, sample = build(data, f"{recogniser('wav2vec', labels)} {OURS}")
    task.blank_symbol = "<unk>"
    ours, stock = (kind(ours.cfg, task) for kind in (type(ours), CtcCriterion))
    model.w2v_encoder.proj.bias.data[3:8] += torch.tensor([6.0, 5, 5, 5, 5])
    sample["target_label"] = sample["target"].repeat(1, 3)
    with torch.no_grad():
        logs = [logged(x, x(model.eval(), sample)[2]) for x in (ours, stock)]
    assert ours.blank_idx == 3 and logs[0] == pytest.approx(logs[1], abs=2e-3)


def lengths_of(model, sample):
    with torch.no_grad():
        return (~model(**sample["net_input"])["padding_mask"]).sum(1)


def ctc(logits, sample, lengths):
    log_probs = logits.log_softmax(-1).transpose(0, 1)
    batch = (sample["target"], lengths, sample["target_lengths"])
    return F.ctc_loss(log_probs, *batch, reduction="sum")


def plain_logits(model, sample, copies=1):
    """`[B, T, V]` for each view of one pass over a doubled batch."""
    doubled = {key: x.repeat_interleave(copies, 0) for key, x in sample["net_input"].items()}
    logits = model(**doubled)["encoder_out"].transpose(0, 1)
    return [logits[view::copies] for view in range(copies)]


@both_paths
@pytest.mark.parametrize("kind", ["wav2vec", "hubert"])
@pytest.mark.sampled("wav2vec-ltr|hubert-big")
def test_cr_ctc(data, recogniser, kind, labels):
    flags = f"{recogniser(kind, labels)} {NOISY} {OURS} --loss-terms cr_ctc --cr-ctc-weight 3"
    _, model, criterion, sample = build(data, f"{flags} --cr-ctc-warmup 8 --cr-ctc-mask-factor 2.5")
    lengths, encoder = lengths_of(model, sample), model.w2v_encoder.w2v_model
    live = torch.arange(28) < lengths[:, None]
    for updates, ramp in ((0, 0), (2, 0.25), (100, 1)):
        model.set_num_updates(updates)
        assert encoder.mask_prob == 0.3
        loss, size, log = seeded(criterion, model, sample)
        encoder.mask_prob = 0.75
        a, b = seeded(plain_logits, model, sample, 2)
        encoder.mask_prob = 0.3
        apart = (kl(b.detach(), a) + kl(a.detach(), b))[live].sum() / 2
        both = (ctc(a, sample, lengths) + ctc(b, sample, lengths)) / 2
        assert_same_loss(loss, both + 3 * ramp * apart, model, tolerance=2e-3)
        wanted = {"cr_ctc_kl": apart, "nll_loss": both}
        wanted = {key: value.item() / size / math.log(2) for key, value in wanted.items()}
        assert {key: logged(criterion, log)[key] for key in wanted} == pytest.approx(
            wanted, abs=1e-3
        )
    assert apart > 1
    model.eval()
    assert_same_loss(
        criterion(model, sample)[0], ctc(*plain_logits(model, sample), sample, lengths), model, 2e-3
    )


def cut_after(model, layer):
    """The same weights, without the layers above."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    weight = model.w2v_encoder.w2v_model.encoder.pos_conv[0].weight
    short = copy.deepcopy(model, {**shared, id(weight): weight})
    del short.w2v_encoder.w2v_model.encoder.layers[layer:]
    return short


@pytest.mark.parametrize(
    ("kind", "labels", "flags"),
    [
        ("wav2vec", "ltr", ""),
        ("hubert", "big", ""),
        ("pre-norm", "big", "--checkpoint-activations"),
        ("pre-norm", "ltr", "--freeze-finetune-updates 5"),
    ],
)
def test_inter_ctc_scores_the_named_layers_whatever_layerdrop_skips(
    data, recogniser, kind, labels, flags
):
    flags = f"{recogniser(kind, labels)} {flags} --layerdrop 0.5 {OURS} --loss-terms inter_ctc"
    _, model, criterion, sample = build(data, f"{flags} --inter-ctc-layers 2,1")
    # 27 frames, which the encoder pads to 28 for its layers.
    sample["net_input"] = {key: x[:, :8960] for key, x in sample["net_input"].items()}
    lengths, skipped = lengths_of(model, sample), set()
    for seed in (0, 1, 2, 3, 6, 11):
        skipped.add(tuple(seeded(np.random.random, 3, seed=seed) <= 0.5))
        loss, size, log = seeded(criterion, model, sample, seed=seed)
        first, second, last = (
            ctc(*seeded(plain_logits, cut_after(model, n), sample, seed=seed), sample, lengths)
            for n in (1, 2, 3)
        )
        assert_same_loss(loss, 0.7 * last + 0.3 * (first + second) / 2, model, tolerance=2e-3)
        mean = (first + second).item() / 2 / size / math.log(2)
        assert logged(criterion, log)["inter_ctc_loss"] == pytest.approx(mean, abs=1e-3)
    assert len(skipped) == 6 and (True,) * 3 in skipped
    if "freeze" in flags:
        reached = gradients(criterion(model, sample)[0], model)
        assert set(reached) == {"w2v_encoder.proj.weight", "w2v_encoder.proj.bias"}


def test_inter_ctc_logs_the_mean_of_two_views(data, recogniser):
    flags, logs = f"{recogniser('wav2vec')} {OURS} --loss-terms inter_ctc", []
    for more in ("", ",cr_ctc"):
        _, model, criterion, sample = build(data, flags + more)
        logs.append(logged(criterion, criterion(model, sample)[2])["inter_ctc_loss"])
    assert logs[1] == pytest.approx(logs[0], abs=2e-3)


@pytest.fixture(scope="module")
def teachers(data, recogniser, tmp_path_factory):
    """By their labels. They were trained on normalised audio, in a folder that has gone."""
    folder = tmp_path_factory.mktemp("ctc")
    audio = shutil.copytree(data / "audio", folder / "audio")
    for labels in ("ltr", "big"):
        model = recogniser("pre-norm", labels)
        train(audio, folder / labels, "--criterion ctc --max-update 1 --lr 1e-3", model=model)
    shutil.rmtree(audio)
    return {labels: folder / labels / "checkpoint_last.pt" for labels in ("ltr", "big")}


@both_paths
@pytest.mark.parametrize("terms", ["r3f", "rdrop,distill", "distill", "cr_ctc,r3f,distill"])
def test_the_general_terms(data, recogniser, teachers, labels, terms):
    flags = f"{recogniser('wav2vec', labels)} {MASKING} {OURS} --loss-terms {terms} --eps 0"
    flags += " --r3f-lambda 0.1 --rdrop-alpha 3 --cr-ctc-warmup 0"
    flags += f" --teacher-path {teachers[labels]} --distill-alpha 0.4 --distill-temperature 2"
    # Where the views share their masks, only dropout parts them.
    flags += " --mask-prob 0 --final-dropout 0.3" * (terms == "r3f")
    _, model, criterion, sample = build(data, flags)
    lengths, (loss, size, log) = lengths_of(model, sample), seeded(criterion, model, sample)
    live = torch.arange(28) < lengths[:, None]
    views = seeded(plain_logits, model, sample, 1 if terms == "distill" else 2)
    scores = [ctc(view, sample, lengths) for view in views[: 1 if terms == "r3f" else 2]]
    if "distill" in terms:
        _, teacher, _, normalised = build(data, f"{recogniser('pre-norm', labels)} --criterion ctc")
        teacher.load_state_dict(torch.load(teachers[labels], weights_only=False)["model"])
        soft = plain_logits(teacher.eval(), normalised)[0].detach() / 2
        taught = [kl(soft, view / 2)[live].sum() for view in views[: len(scores)]]
        mean = sum(taught).item() / len(taught) / size / math.log(2)
        assert logged(criterion, log)["distill_kl"] == pytest.approx(mean, abs=1e-3) and mean > 0.01
        scores = [0.6 * x + 1.6 * y for x, y in zip(scores, taught)]
    a, b = views[0], views[-1]
    weight = 0.1 * sample["ntokens"] / 5 * ("r3f" in terms) + 1.5 * ("rdrop" in terms)
    expected = weight * symmetric(a, b)[live].sum() + sum(scores) / (1 + ("cr_ctc" in terms))
    if "cr_ctc" in terms:
        expected = expected + 0.1 * (kl(b.detach(), a) + kl(a.detach(), b))[live].sum()
    assert_same_loss(loss, expected, model, tolerance=2e-3)


def test_r3f_noises_the_audio_and_the_model_adds_its_losses(data, recogniser):
    flags = f"{recogniser('wav2vec', 'big')} {OURS} --loss-terms r3f,model --eps 0.1 --r3f-lambda 1"
    _, model, criterion, sample = build(data, flags)
    model.get_losses = lambda output, _: {"size": output["encoder_out"][:9].square().mean()}
    loss, size, log = criterion(model, sample)
    (logits,), values = plain_logits(model, sample), logged(criterion, log)
    own = logits[:, :9].square().mean() + ctc(logits, sample, lengths_of(model, sample))
    assert values["symm_kl"] > 0.01
    assert loss.item() == pytest.approx(own.item() + values["symm_kl"] * size, abs=0.02)


def test_a_teacher_cannot_have_normalising_undone(data, recogniser, tmp_path):
    model = recogniser("wav2vec")
    train(data / "audio", tmp_path, "--criterion ctc --max-update 1 --lr 0", model=model)
    flags = f"{OURS} --loss-terms distill --teacher-path {tmp_path}/checkpoint_last.pt"
    with pytest.raises(ValueError, match="audio that is not normalised"):
        build(data, f"{recogniser('pre-norm')} {flags}")


@pytest.mark.parametrize(("kind", "labels"), [("wav2vec", "big"), ("hubert", "ltr")])
def test_a_clip_that_is_too_short_is_counted_and_named_once(data, recogniser, caplog, kind, labels):
    flags = f"{recogniser(kind, labels)} --zero-infinity"
    _, model, ours, sample = build(data, f"{flags} {OURS}")
    assert "too_short" not in logged(ours, ours(model, sample)[2])
    sample["target"] = F.pad(sample["target"], (0, 10), value=1)
    sample["target"][1], sample["target_lengths"][1] = 4, 15  # with its blanks, 29 frames
    (loss, _, log), (*_, again) = ours(model, sample), ours(model, sample)
    stock = build(data, f"{flags} --criterion ctc").criterion
    assert_same_loss(loss, stock(model, sample)[0], model, tolerance=2e-3)
    assert logged(ours, log, again)["too_short"] == 2
    assert caplog.text.count("fewer frames") == 1
    assert "1train.wav has fewer frames than its transcript needs" in caplog.text


def test_clips_that_are_shorter_than_a_frame_are_too_short(data, recogniser):
    flags = f"{recogniser('wav2vec')} {OURS} --zero-infinity"
    _, model, criterion, sample = build(data, flags, sentences=4)
    for row, samples in enumerate((500, 300, 0)):
        sample["net_input"]["padding_mask"][row, samples:] = True
    assert logged(criterion, criterion(model, sample)[2])["too_short"] == 3


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("hubert", "without --pad-audio", r"give \+task.pad_audio=true"),
        ("hubert", "without --single-target", r"give \+task.single_target=true"),
        ("wav2vec", "--max-sample-size 9000", "crops audio to 9000 .* train has a clip of 9600"),
        ("wav2vec", "--autoregressive", "this batch is for a decoder"),
        ("wav2vec", "--post-process letters", "--post-process letters is unknown"),
        ("wav2vec", "--loss-terms cr_ctc --apply-mask --cr-ctc-mask-factor 20", "every frame"),
        ("wav2vec", "--loss-terms cr_ctc,rdrop", "choose one"),
        ("wav2vec", "--loss-terms r3f --r3f-include-padding", "is for text"),
        ("wav2vec", "--loss-terms inter_ctc --inter-ctc-layers 0,1", "numbers from 1"),
        ("wav2vec", "--loss-terms inter_ctc --inter-ctc-layers 3", "below the model's last layer"),
    ],
)
def test_what_would_be_wrong_is_refused(data, recogniser, kind, flags, message):
    with pytest.raises(ValueError, match=message):
        given, _, left_out = flags.partition("without ")
        own = recogniser(kind).replace(left_out, "")
        _, model, criterion, sample = build(data, f"{own} {OURS} {given}")
        criterion(model, sample)


def test_its_terms_are_refused_elsewhere(data):
    with pytest.raises(ValueError, match="cr_ctc needs --criterion fused_ctc"):
        build(data, f"{TRANSFORMER} --criterion fused_cross_entropy --loss-terms cr_ctc")


def test_without_editdistance_it_is_refused_at_the_start(data, recogniser, monkeypatch):
    monkeypatch.setattr("fairseq_ext.metrics._error_rate.find_spec", lambda _: None)
    with pytest.raises(ValueError, match="pip install editdistance"):
        build(data, f"{recogniser('wav2vec')} {OURS}")


def test_no_word_comes_from_huberts_padding(data, recogniser):
    _, model, criterion, sample = build(data, f"{recogniser('hubert')} {OURS}")

    def letter_on_padding(_, __, output):
        output["encoder_out"].zero_()[..., 0] = 1
        output["encoder_out"][..., 4] += 9 * output["padding_mask"].T

    model.register_forward_hook(letter_on_padding)
    with torch.no_grad():
        assert criterion.ctc_heads(model.eval(), sample)[0].greedy(0) == [[]] * 5
        # As fairseq's own decoders read it.
        assert not model.get_logits(model(**sample["net_input"])).argmax(-1).any()


def test_the_joint_criterion_fuses_a_large_ctc_head(data, tmp_path):
    speech = shutil.copytree(data / "speech", tmp_path / "speech")
    with (speech / "dict.txt").open("a") as file:
        file.writelines(f"spare{number} 1\n" for number in range(1000))
    name = "label_smoothed_cross_entropy_with_ctc --ctc-weight 0.5"
    _, model, ours, sample = build(tmp_path, f"{SPEECH} --criterion fused_{name}")
    stock = build(tmp_path, f"{SPEECH} --criterion {name}").criterion
    ours(model.eval(), sample)  # past the probe
    with Operations() as seen:
        loss = ours(model, sample)[0]
    assert_same_loss(loss, stock(model, sample)[0], model, tolerance=2e-3)
    output = model(**sample["net_input"])
    head, (_, lengths) = (
        ours.encoder_ctc_head(model, output, sample),
        model.get_ctc_output(output, {}),
    )
    assert head.weight.is_set_to(model.encoder.ctc_proj.weight) and head.lengths.equal(lengths)
    assert seen.largest < head.features.shape[:2].numel() * len(head.weight)
    model.encoder.ctc_proj.register_forward_hook(lambda _, __, logits: logits / 2)
    assert_same_loss(ours(model, sample)[0], stock(model, sample)[0], model, tolerance=2e-3)


FLAGS = f"{STEADY} --batch-size 2 --lr 1e-3 --freeze-finetune-updates 1"


@pytest.mark.parametrize("kind", ["wav2vec", "hubert"])
@pytest.mark.sampled("wav2vec")
def test_a_stock_run_goes_on_with_it_in_mid_epoch(data, recogniser, tmp_path, kind):
    def fit(folder, criterion, updates):
        flags = f"{FLAGS} --sentence-avg --criterion {criterion} --max-update {updates}"
        return train(data / "audio", tmp_path / folder, flags, model=recogniser(kind))

    whole, _, switched = (
        fit("whole", "ctc", 5),
        fit("parts", "ctc", 2),
        fit("parts", "fused_ctc", 5),
    )
    assert_same_weights(switched.weights, whole.weights)
    for tag, count in (("train_inner", 3), ("valid", 2)):
        for ours, stock in zip(switched.records(tag)[-count:], whole.records(tag)[-count:]):
            assert ours.keys() - {"best_loss"} == stock.keys() - {"best_loss"}
            for key in ours.keys() & {"loss", "nll_loss", "uer", "wer", "raw_wer", "ntokens"}:
                assert ours[key] == pytest.approx(stock[key], abs=2e-3)


def test_two_ranks_equal_one_and_validate_alike(data, recogniser, tmp_path):
    model, terms = recogniser("pre-norm", "big"), "--loss-terms inter_ctc --inter-ctc-layers 1"
    flags = f"{FLAGS} {OURS} {terms} --max-update 4"
    one = train(data / "audio", tmp_path / "one", f"{flags} --update-freq 2", model=model)
    two = train(data / "audio", tmp_path, flags, model=model, ranks=2)
    assert_ranks_agree(two)
    assert_same_weights(two.weights, one.weights)
    for key in ("uer", "wer", "raw_wer"):
        assert two.column(key, "valid") == one.column(key, "valid")
    validate = f"{data}/audio --path {tmp_path}/checkpoint_last.pt --task {ctc_task()} --cpu "
    validate += f"--user-dir {USER_DIR} --batch-size 2 --required-batch-size-multiple 1 "
    validate += "--num-workers 0 --log-format json --distributed-backend gloo"
    assert (
        run("validate", validate, ranks=2).column("uer", "valid")[-1:]
        == one.column("uer", "valid")[-1:]
    )


@pytest.mark.parametrize(
    "flags", ["--fp16 --fp16-init-scale 2", "--checkpoint-activations", "--ddp-backend legacy_ddp"]
)
@pytest.mark.sampled("fp16")
def test_the_terms_on_two_ranks_through_the_frozen_updates(data, recogniser, tmp_path, flags):
    flags = f"{FLAGS} {NOISY} {OURS} {flags} --max-update 4 --loss-terms cr_ctc,inter_ctc,r3f"
    flags += " --inter-ctc-layers 2 --cr-ctc-warmup 2"
    result = train(data / "audio", tmp_path, flags, model=recogniser("pre-norm", "big"), ranks=2)
    assert_ranks_agree(result)
    assert result.column("num_updates") == [1, 2, 3, 4]
    for key in ("loss", "cr_ctc_kl", "inter_ctc_loss", "gnorm"):
        assert all(0 < value < math.inf for value in result.column(key))
    assert "cr_ctc_kl" not in result.records("valid")[-1]


@pytest.mark.parametrize("spare", [0, 1000])
def test_inter_ctc_on_the_joint_criterion(data, tmp_path, spare):
    speech = shutil.copytree(data / "speech", tmp_path / "speech")
    with (speech / "dict.txt").open("a") as file:
        file.writelines(f"spare{number} 1\n" for number in range(spare))
    flags, name = f"{SPEECH} --encoder-layers 2 --ctc-weight 0.5", "label_smoothed_cross_entropy"
    own = f"--criterion fused_{name}_with_ctc --loss-terms inter_ctc"
    _, model, ours, sample = build(tmp_path, f"{flags} {own}")
    stock = build(tmp_path, f"{flags} --criterion {name}_with_ctc").criterion
    decoder = build(tmp_path, f"{SPEECH} --criterion {name}").criterion
    loss, layers = ours(model, sample)[0], model.encoder.transformer_layers
    expected = 0.7 * stock(model, sample)[0] + 0.3 * decoder(model, sample)[0]
    model.encoder.transformer_layers = layers[:1]
    expected = expected + 0.3 * (stock(model, sample)[0] - decoder(model, sample)[0])
    model.encoder.transformer_layers = layers
    assert_same_loss(loss, expected, model, tolerance=2e-3)

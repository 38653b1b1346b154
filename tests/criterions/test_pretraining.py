"""`fused_hubert` and `fused_wav2vec` against the stock criterions, on the stock models."""

import copy
import logging
import math
import sys

import numpy as np
import pytest
import torch
from fairseq.models.hubert import HubertModel
from fairseq.models.wav2vec import Wav2Vec2Model

from tests.support.catalogue import STEADY
from tests.support.commands import (
    NO_CASE,
    USER_DIR,
    assert_ranks_agree,
    assert_same_weights,
    run,
    train,
)
from tests.support.models import HUBERT, WAV2VEC, build, gradients, logged
from tests.support.processes import assert_success, launch
from tests.support.references import Operations

TWO_SETS = "--labels \"['km','more']\""
QUANTISED = "--quantize-targets --infonce --loss-weights [0.1,10]"
LOG_KEYS = "--log-keys \"['prob_perplexity','temp']\""
CASES = {
    "hubert": [
        "--loss-weights [10]",
        f"{TWO_SETS} --pred-nomask-weight 0.5 --pred-masked-weight 2",
        f"{TWO_SETS} --untie-final-proj --loss-weights [3]",
        f"{TWO_SETS} --target-glu --pred-nomask-weight 1",
        "--skip-nomask",
        "--skip-masked --pred-masked-weight 0 --pred-nomask-weight 1",
        "--pad-audio --pred-nomask-weight 1 --mask-channel-prob 0.3 --mask-channel-length 2",
        "--layer-type conformer --attn-type espnet --depthwise-conv-kernel-size 3",
    ],
    "wav2vec": [
        f"{QUANTISED} {LOG_KEYS}",
        "--infonce --loss-weights [10]",
        f"{QUANTISED} --target-glu",
        f"{QUANTISED} --cross-sample-negatives 3",
        "--infonce --num-negatives 0 --cross-sample-negatives 3",
        f"{QUANTISED} --negatives-from-everywhere",
        "--infonce --negatives-from-everywhere --target-glu",
        f"{QUANTISED} --codebook-negatives 2",
        f"{QUANTISED} --codebook-negatives 2 --negatives-from-everywhere --target-glu",
        "--quantize-targets --quantize-input --infonce --loss-weights [0,2]",
        f"{QUANTISED} --enable-padding",
        f"{QUANTISED} --layer-type conformer --attn-type espnet --pos-enc-type rope",
    ],
}
MODELS = {"hubert": HUBERT, "wav2vec": WAV2VEC}
USUAL = {"hubert": CASES["hubert"][0], "wav2vec": CASES["wav2vec"][0]}
both = pytest.mark.parametrize("name", MODELS)


def pair(data, name, flags):
    _, model, ours, sample = build(data, f"{MODELS[name]} --criterion fused_{name} {flags}")
    return model, ours, build(data, f"{MODELS[name]} --criterion {name} {flags}").criterion, sample


def observe(criterion, model, sample):
    """Of a first batch, a later one and one to validate."""
    state = copy.deepcopy(model.state_dict())
    torch.manual_seed(0), np.random.seed(0)
    steps = []
    for training in (True, True, False):
        loss, size, log = criterion(model.train(training), copy.deepcopy(sample))
        streams = [torch.rand(()).item(), np.random.rand()]
        logs = dict(logged(criterion, log))
        steps.append(((loss.detach(), float(size), gradients(loss, model), streams), logs))
    model.load_state_dict(state)
    return steps


def assert_same(ours, stock, model, sample, tolerance=2e-4):
    for (own, own_log), (theirs, log) in zip(*(observe(x, model, sample) for x in (ours, stock))):
        scale = max(1, *(x.abs().max() for x in theirs[2].values()))
        torch.testing.assert_close(own, theirs, rtol=tolerance, atol=tolerance * scale / 10)
        assert own[3] == theirs[3]
        assert own_log == pytest.approx(log, abs=2e-3, rel=10 * tolerance)


@pytest.mark.parametrize(("name", "flags"), [(x, y) for x in CASES for y in CASES[x]])
def test_loss_gradients_streams_and_log_are_stocks(data, caplog, name, flags):
    caplog.set_level(logging.INFO)
    model, ours, stock, sample = pair(data, name, flags)
    assert_same(ours, stock, model, sample)
    assert caplog.text.count("head is fused") == 1 and "stock's path" not in caplog.text


@both
def test_under_autocast_the_first_batchs_check_costs_no_weight_its_gradient(data, name):
    model, ours, stock, sample = pair(data, name, f"{USUAL[name]} --target-glu")
    reached = []
    for criterion in (ours, stock):
        with torch.autocast("cpu", torch.bfloat16):
            loss = criterion(model.train(), copy.deepcopy(sample))[0]
        reached.append({key for key, x in gradients(loss, model).items() if x.any()})
    assert reached[0] == reached[1] and "target_glu.0.weight" in reached[0]


@both
def test_in_fp16_it_is_as_close_to_fp32_as_stock(data, name):
    model, ours, stock, sample = pair(
        data, name, USUAL[name].replace("--quantize-targets", "").replace("0.1,", "")
    )
    exact = observe(stock, model, sample)[2][0]
    sample["net_input"]["source"] = sample["net_input"]["source"].half()
    own, theirs = (observe(x, model.half(), sample)[2][0] for x in (ours, stock))
    assert own[0].dtype == torch.float32 and abs(own[0] / theirs[0] - 1) < 1e-3
    for key, wanted in exact[2].items():
        errors = [(x[2][key] - wanted).abs().max() for x in (own, theirs)]
        assert errors[0] <= 2 * errors[1] + 2e-3 * max(1, wanted.abs().max()), key


def test_a_class_with_the_positives_embedding_is_left_out(data, caplog):
    model, ours, stock, sample = pair(data, "hubert", "")
    model.label_embs_concat.data[5] = model.label_embs_concat.data[4]
    model.label_embs_concat.data[4:6, 0] = torch.tensor([0.0, -0.0])
    assert_same(ours, stock, model, sample)
    assert "stock's path" not in caplog.text


def test_wav2vec_with_masks_and_a_padding_count_from_the_task(data, caplog):
    model, ours, stock, sample = pair(data, "wav2vec", QUANTISED)
    frames = model.extract_features(sample["net_input"]["source"], None)["x"].shape[:2]
    mask = torch.arange(frames[1]).expand(frames) % 2 == 0
    sample["net_input"].update(mask_indices=mask, padding_count=2)
    assert_same(ours, stock, model, sample)
    assert "stock's path" not in caplog.text


def test_wav2vec_unreduced(data):
    model, ours, stock, sample = pair(data, "wav2vec", "--infonce")
    losses = []
    for criterion in (ours, stock):
        torch.manual_seed(0), np.random.seed(0)
        losses.append(criterion(model, sample, reduce=False)[0])
    torch.testing.assert_close(*losses)


def doubled(method):
    return lambda *args: 2 * method(*args)


@pytest.mark.parametrize("where", ["subclass", "instance", "stock class"])
@pytest.mark.parametrize(
    ("name", "cls", "method"),
    [("hubert", HubertModel, "compute_nce"), ("wav2vec", Wav2Vec2Model, "compute_preds")],
)
def test_other_logits_get_stocks_path(data, caplog, monkeypatch, name, cls, method, where):
    model, ours, stock, sample = pair(data, name, f"{USUAL[name]} --target-glu")
    changed = doubled(getattr(cls, method))
    if where == "subclass":
        model.__class__ = type("Mine", (cls,), {method: changed})
    elif where == "instance":
        setattr(model, method, changed.__get__(model))
    else:
        monkeypatch.setattr(cls, method, changed)
    assert_same(ours, stock, model, sample)
    reason = f"has its own {method}"
    reason = "not the cosines" if where == "stock class" or name == "hubert" else reason
    assert caplog.text.count("stock's path") == 1 and reason in caplog.text


def test_the_first_wav2vec_gets_stocks_path(data, caplog):
    layers = "--conv-feature-layers [(8,10,5),(8,8,8)] --conv-aggregator-layers [(8,2,1)]"
    flags = f"--task audio_pretraining --arch wav2vec {layers} --prediction-steps 2"
    _, model, ours, sample = build(data, f"{flags} --balanced-classes --criterion fused_wav2vec")
    assert_same(ours, build(data, f"{flags} --criterion wav2vec").criterion, model, sample)
    assert "Wav2VecModel is no Wav2Vec2Model" in caplog.text


def mask_only(model, frames):
    apply_mask = model.apply_mask

    def few(*args, **kwargs):
        x, mask = apply_mask(*args, **kwargs)
        return x, (torch.arange(mask.shape[1]) < frames).expand_as(mask)

    model.apply_mask = few


@pytest.mark.parametrize(
    ("name", "flags", "frames"),
    [
        ("hubert", "--loss-weights [10]", 0),
        ("wav2vec", QUANTISED, 0),
        ("wav2vec", QUANTISED, 1),
        ("wav2vec", "--infonce", 0),
        ("wav2vec", f"{QUANTISED} --negatives-from-everywhere", 0),
    ],
)
def test_a_batch_with_no_masked_frame_adds_nothing(data, name, flags, frames):
    model, ours, _, sample = pair(data, name, flags)
    usual = ours(model, sample)[2]
    mask_only(model, frames)
    loss, size, log = ours(model, sample)
    found = gradients(loss, model)
    assert loss == size == 0 and "encoder.layers.0.fc1.weight" in found
    assert not any(gradient.any() for gradient in found.values())
    assert logged(ours, log, usual)["loss"] == logged(ours, usual)["loss"]
    assert all(math.isfinite(value) for value in logged(ours, log).values())


def test_huberts_accuracy_is_that_of_all_frames(data):
    from fairseq import metrics

    model, ours, stock, sample = pair(data, "hubert", "")
    outputs = []
    for frames in (1, 20):
        mask_only(model, frames)
        for criterion in (ours, stock):
            torch.manual_seed(0), np.random.seed(0)
            outputs.append(criterion(model, sample)[2])
    with metrics.aggregate(new_root=True) as meters:
        for output in outputs[::2]:
            type(ours).reduce_metrics([output])
    correct, count = (sum(x[f"{key}_m_0"] for x in outputs[1::2]) for key in ("correct", "count"))
    assert meters.get_smoothed_value("correct_m_0") == pytest.approx(correct / count, abs=1e-6)


@both
def test_it_builds_no_tensor_of_all_candidates_and_reads_less(data, name):
    model, ours, stock, sample = pair(data, name, f"{USUAL[name]} --final-dim 512 --target-glu")
    ours(model, sample)
    seen = []
    for criterion in (ours, stock):
        with Operations() as operations:
            criterion(model, sample)[0].backward()
        seen.append(operations)
    # The GLU's own weight is the largest that is left.
    assert seen[0].largest == 2 * 512 * 512 or seen[0].largest < seen[1].largest / 4
    assert seen[0].host_reads <= seen[1].host_reads - 5


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("hubert", "--pred-masked-weight 0", "are both 0"),
        ("hubert", "--skip-masked", "must be 0 with the model's skip_masked"),
        ("hubert", "--loss-weights [1,2]", "2 weights, but the model has 1"),
        ("wav2vec", "", "needs --infonce"),
        ("wav2vec", "--log-keys \"['logits']\"", "cannot log 'logits'"),
    ],
)
def test_what_cannot_work_is_named(data, name, flags, message):
    with pytest.raises(ValueError, match=message):
        _, model, criterion, sample = build(
            data, f"{MODELS[name]} --criterion fused_{name} {flags}"
        )
        criterion(model, sample)


def fit(data, folder, name, criterion, flags, **how):
    flags = f"--criterion {criterion} {USUAL[name]} {STEADY} --lr 0.005 --batch-size 2 {flags}"
    return train(data / "audio", folder, flags, model=MODELS[name], **how)


@both
@pytest.mark.sampled("hubert")
def test_a_running_job_switches_either_way(data, tmp_path, name):
    for updates in (2, 5, 8):  # in mid-epoch, where the meters are restored too
        stock = fit(data, tmp_path / "stock", name, name, f"--max-update {updates}", user_dir=None)
    for criterion, updates in ((name, 2), (f"fused_{name}", 5)):
        fit(data, tmp_path, name, criterion, f"--max-update {updates}")
    assert_success(launch(load_without_us, tmp_path / "checkpoint_last.pt"))
    flags = f"{validation(data, tmp_path, name)} --user-dir {USER_DIR} --distributed-backend gloo"
    # Three batches, so one rank gets an empty one.
    assert run("validate", flags, ranks=2).column("loss", "valid")[0] > 0
    last = fit(data, tmp_path, name, name, "--max-update 8", user_dir=None)
    assert_same_weights(last.weights, stock.weights, tolerance=1e-4)


def load_without_us(path):
    from fairseq.checkpoint_utils import load_model_ensemble_and_task

    assert load_model_ensemble_and_task([str(path)]) and "fairseq_ext.criterions" not in sys.modules


def validation(data, folder, name):
    task = " ".join(MODELS[name].split()[:2]) + " --label-rate 50 --labels \"['km']\"" * (
        name == "hubert"
    )
    return (
        f"{data}/audio --path {folder}/checkpoint_last.pt {task} --batch-size 2 --log-format json"
    )


@both
@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp", "legacy_ddp --fp16"])
@pytest.mark.sampled("pytorch_ddp-hubert|fp16-wav2vec")
def test_two_ranks_with_a_dummy_batch_follow_stock(data, tmp_path, name, backend):
    flags = f"--ddp-backend {backend} --fp16-init-scale 1 --max-update 4 --find-unused-parameters"
    ours, stock = (
        fit(
            data,
            tmp_path / x,
            name,
            x,
            f"{flags} --encoder-layers 2 --encoder-layerdrop 0.3",
            ranks=2,
        )
        for x in (f"fused_{name}", name)
    )
    assert_ranks_agree(ours)
    assert ours.column("bsz") == stock.column("bsz") == [4, 2, 4, 2]
    tolerance = 0.02 if "fp16" in backend else 1e-4
    assert_same_weights(ours.weights, stock.weights, tolerance)
    assert ours.column("loss") == pytest.approx(stock.column("loss"), abs=2e-3 + tolerance)


@pytest.mark.sampled(NO_CASE)
@both
def test_a_compiled_model_stays_fused(data, caplog, name):
    model, ours, stock, sample = pair(data, name, f"{USUAL[name]} --dropout 0")
    torch.compiler.reset()
    assert_same(ours, stock, torch.compile(model, backend="eager"), sample)
    assert "stock's path" not in caplog.text


def with_its_own(model, **methods):
    model.__class__ = type("Relative", (type(model),), methods)


def own_forward(self, *args, **options):
    return HubertModel.forward(self, *args, **options)


def own_nce(self, x, positives, negatives, change=lambda x: x):
    candidates = change(torch.cat([positives[None], negatives]))
    logits = torch.cosine_similarity(x[None], candidates, dim=-1) / self.logit_temp
    logits[1:][(positives == negatives).all(-1)] = -math.inf
    return logits.T


@pytest.mark.parametrize("flags", ["", f"{TWO_SETS} --target-glu --pred-nomask-weight 1"])
def test_a_relative_is_known_by_what_it_computes(data, caplog, flags):
    model, ours, stock, sample = pair(data, "hubert", flags)
    with_its_own(model, forward=own_forward, compute_nce=own_nce)
    assert_same(ours, stock, model, sample)
    assert "stock's path" not in caplog.text


def test_a_relative_with_the_same_logits_and_another_gradient(data, caplog):
    model, ours, stock, sample = pair(data, "hubert", "")
    with_its_own(model, compute_nce=lambda *args: own_nce(*args, change=torch.detach))
    assert_same(ours, stock, model, sample)
    assert "gradients are not those of cosines" in caplog.text


@pytest.mark.parametrize("cosines", [True, False])
def test_logits_of_every_frame_and_class_as_av_hubert_has_them(caplog, cosines):
    from fairseq_ext.adapters.speech import HubertHeads

    class Head(torch.nn.Module):
        logit_temp, compute_nce = 0.1, HubertModel.compute_nce  # it has both

        def compute_logits(self, x, classes):
            dots = (x[:, :, None] * classes).sum(-1)
            lengths = x.norm(dim=-1, keepdim=True) * classes.norm(dim=-1) if cosines else 1
            return dots / lengths / self.logit_temp

    head, inputs = Head(), [torch.randn(x, requires_grad=True) for x in ((3, 50, 64), (40, 64))]
    expected = head.compute_logits(*inputs)
    with HubertHeads().lean(head), Operations() as operations:
        logits = head.compute_logits(*inputs)
    both = ((x, torch.autograd.grad(x.logsumexp(-1).sum(), inputs)) for x in (logits, expected))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)
    assert (operations.largest < 3 * 50 * 40 * 64 / 10) == cosines
    assert ("stock's path" in caplog.text) != cosines


def test_a_relative_that_cannot_be_checked(data, caplog):
    def whole_batches(self, x, *others):
        assert len(x) > 4
        return own_nce(self, x, *others)

    model, ours, stock, sample = pair(data, "hubert", "")
    with_its_own(model, compute_nce=whole_batches)
    assert_same(ours, stock, model, sample)
    assert "cannot be checked on a few frames" in caplog.text
